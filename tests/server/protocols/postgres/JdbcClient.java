import java.sql.*;
import java.time.Instant;

/** Uses the PostgreSQL driver as an application would, and prints what it gets. */
public class JdbcClient {
    public static void main(String[] arguments) throws Exception {
        try (Connection db = DriverManager.getConnection("jdbc:postgresql://127.0.0.1:" + arguments[0] + "/d", "u", "")) {
            DatabaseMetaData catalog = db.getMetaData();
            print("table", catalog.getTables(null, "public", "ord%", new String[] {"TABLE"}), "TABLE_NAME");
            print("columns", catalog.getColumns(null, "public", "orders", "%"), "COLUMN_NAME", "TYPE_NAME");
            print("key", catalog.getPrimaryKeys(null, "public", "orders"), "COLUMN_NAME");

            // From its sixth run on, the driver uses a named statement and binary values.
            PreparedStatement query = db.prepareStatement("SELECT * FROM orders WHERE customer = ? AND ts > ? AND id > ?");
            for (int run = 0; run < 7; run++) {
                query.setString(1, "ann");
                query.setTimestamp(2, Timestamp.from(Instant.parse("2026-01-02T03:05:00Z")));
                query.setLong(3, 0);
                for (ResultSet row = query.executeQuery(); row.next(); ) {
                    System.out.printf(
                        "%d %s %s %s%n", row.getLong(1), row.getString(2), row.getBigDecimal(3), row.getTimestamp(4).toInstant());
                }
            }

            db.createStatement().execute("CREATE TABLE from_java (n int)");
            PreparedStatement insert = db.prepareStatement("INSERT INTO from_java VALUES (?)");
            for (int n = 0; n < 2; n++) {
                insert.setInt(1, n);
                insert.addBatch();
            }
            insert.executeBatch();
            print("batch", db.createStatement().executeQuery("SELECT count(*) FROM from_java"), "count");

            db.setAutoCommit(false);
            Statement inParts = db.createStatement();
            inParts.setFetchSize(2);
            print("fetched", inParts.executeQuery("SELECT id FROM orders ORDER BY id"), "id");
            db.commit();
            try {
                db.createStatement().executeQuery("SELECT * FROM nope");
            } catch (SQLException error) {
                System.out.println("error " + error.getSQLState());
            }
        }
    }

    static void print(String label, ResultSet rows, String... columns) throws SQLException {
        StringBuilder line = new StringBuilder(label);
        while (rows.next()) {
            for (String column : columns) {
                line.append(column == columns[0] ? " " : ":").append(rows.getString(column));
            }
        }
        System.out.println(line);
    }
}
