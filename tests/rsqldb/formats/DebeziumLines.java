import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.FileReader;
import java.util.Properties;

/** Runs Debezium with the properties in a file, and prints each message's value on a line. */
public class DebeziumLines {
    public static void main(String[] arguments) throws Exception {
        var properties = new Properties();
        properties.load(new FileReader(arguments[0]));
        DebeziumEngine.create(Json.class).using(properties).notifying(event -> System.out.println(event.value())).build().run();
        System.exit(1);
    }
}
