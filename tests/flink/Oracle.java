import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.types.Row;
import org.apache.flink.types.RowKind;
import org.apache.flink.util.CloseableIterator;

/** Runs queries on an embedded Flink. It reads one JSON request a line, and prints one JSON answer a line. */
public class Oracle {
    public static void main(String[] arguments) throws Exception {
        ObjectMapper json = new ObjectMapper();
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in));
        TableEnvironment environment = null;
        JsonNode setup = null;
        for (String line; (line = requests.readLine()) != null; ) {
            JsonNode request = json.readTree(line);
            if (!request.get("setup").equals(setup)) {
                setup = request.get("setup");
                environment = environment(setup);
            }
            System.out.println(json.writeValueAsString(answer(environment, request)));
        }
        System.exit(0);
    }

    static TableEnvironment environment(JsonNode setup) {
        Configuration settings = new Configuration();
        setup.get("settings").fields().forEachRemaining(s -> settings.setString(s.getKey(), s.getValue().asText()));
        TableEnvironment environment =
                TableEnvironment.create(EnvironmentSettings.newInstance().withConfiguration(settings).build());
        setup.get("statements").forEach(statement -> environment.executeSql(statement.asText()));
        return environment;
    }

    static Map<String, Object> answer(TableEnvironment environment, JsonNode request) {
        try {
            Table table = environment.sqlQuery(request.get("sql").asText());
            List<String> types = table.getResolvedSchema().getColumnDataTypes().stream().map(Object::toString).toList();
            return Map.of("types", types, "rows", request.get("run").asBoolean() ? finalRows(table) : List.of());
        } catch (Throwable error) {
            while (error.getCause() != null) {
                error = error.getCause();
            }
            return Map.of("error", error.getClass().getSimpleName() + ": " + error.getMessage());
        }
    }

    /** The rows that are left once every retraction has been applied. */
    static List<Object> finalRows(Table table) throws Exception {
        List<Object> rows = new ArrayList<>();
        try (CloseableIterator<Row> changes = table.execute().collect()) {
            while (changes.hasNext()) {
                Row row = changes.next();
                if (row.getKind() == RowKind.INSERT || row.getKind() == RowKind.UPDATE_AFTER) {
                    rows.add(plain(row));
                } else {
                    rows.remove(plain(row));
                }
            }
        }
        return rows;
    }

    /** A value that JSON holds exactly: null, a truth value, an integer, text, or a list of such values. */
    static Object plain(Object value) {
        List<Object> members = new ArrayList<>();
        if (value == null || value instanceof Boolean) {
            return value;
        } else if (value instanceof Long || value instanceof Integer || value instanceof Short || value instanceof Byte) {
            return value;
        } else if (value instanceof java.math.BigDecimal number) {
            return number.toPlainString();
        } else if (value instanceof byte[] bytes) {
            return HexFormat.of().formatHex(bytes);
        } else if (value instanceof Row row) {
            for (int field = 0; field < row.getArity(); field++) {
                members.add(plain(row.getField(field)));
            }
        } else if (value instanceof Object[] array) {
            Arrays.stream(array).forEach(element -> members.add(plain(element)));
        } else if (value instanceof Map<?, ?> map) {
            map.forEach((key, item) -> members.add(Arrays.asList(plain(key), plain(item))));
        } else {
            return value.toString();
        }
        return members;
    }
}
