import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.Date;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.ResultSetMetaData;
import java.sql.SQLException;
import java.sql.Timestamp;
import java.sql.Types;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.LocalTime;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.Objects;
import java.util.TimeZone;

/**
 * pgJDBC: the metadata calls with which BI tools list things, prepared statements, fetching in parts and timeouts.
 * Connects as PGHOST, PGPORT, PGUSER, PGPASSWORD and PGDATABASE say, and expects the tables of fixture.sql.
 */
public class Jdbc {
    interface Check {
        void run(Connection connection) throws SQLException;
    }

    static boolean failed;

    public static void main(String[] arguments) {
        // The driver gives the server this zone when it connects.
        TimeZone.setDefault(TimeZone.getTimeZone("Europe/Berlin"));
        run("catalogs and schemas", Jdbc::catalogsAndSchemas);
        run("tables", Jdbc::tables);
        run("columns", Jdbc::columns);
        run("primary keys", Jdbc::primaryKeys);
        run("foreign keys", Jdbc::foreignKeys);
        run("indexes", Jdbc::indexes);
        run("types", Jdbc::types);
        run("keywords", Jdbc::keywords);
        run("privileges", Jdbc::privileges);
        run("routines", Jdbc::routines);
        run("result metadata", Jdbc::resultMetadata);
        run("values", Jdbc::values);
        run("parameters", Jdbc::parameters);
        run("fetch size", Jdbc::fetchSize);
        run("timeout", Jdbc::timeout);
        System.exit(failed ? 1 : 0);
    }

    static void run(String name, Check check) {
        var env = System.getenv();
        var url = "jdbc:postgresql://" + env.get("PGHOST") + ":" + env.get("PGPORT") + "/" + env.get("PGDATABASE");
        try (var connection = DriverManager.getConnection(
                url + "?socketTimeout=60", env.get("PGUSER"), env.get("PGPASSWORD"))) {
            check.run(connection);
            System.out.println("ok " + name);
        } catch (SQLException | RuntimeException | AssertionError error) {
            failed = true;
            System.err.println("FAILED " + name);
            error.printStackTrace();
        }
    }

    static void expect(String what, Object actual, Object expected) {
        if (!Objects.equals(actual, expected)) {
            throw new AssertionError(what + ":\n  expected " + expected + "\n  but got  " + actual);
        }
    }

    static void expectRows(String what, List<String> actual, String... expected) {
        expect(what, actual, List.of(expected));
    }

    static void expectAmong(String what, List<String> actual, String... expected) {
        for (var item : expected) {
            if (!actual.contains(item)) {
                throw new AssertionError(what + ":\n  missing " + item + "\n  from    " + actual);
            }
        }
    }

    /** Each row as the values of these columns, joined by `|`. */
    static List<String> rows(ResultSet result, String... columns) throws SQLException {
        try (result) {
            var rows = new ArrayList<String>();
            while (result.next()) {
                var values = new ArrayList<String>();
                for (var column : columns) {
                    values.add(String.valueOf(result.getObject(column)));
                }
                rows.add(String.join("|", values));
            }
            return rows;
        }
    }

    static void expectUsable(Connection connection) throws SQLException {
        var result = connection.createStatement().executeQuery("SELECT count(*) AS n FROM sales");
        expectRows("a plain query", rows(result, "n"), "5000");
    }

    static void catalogsAndSchemas(Connection connection) throws SQLException {
        var meta = connection.getMetaData();
        expect("catalog", connection.getCatalog(), "shop");
        expect("schema", connection.getSchema(), "public");
        expectAmong("catalogs", rows(meta.getCatalogs(), "TABLE_CAT"), "shop");
        expectAmong("schemas", rows(meta.getSchemas(), "TABLE_SCHEM"), "information_schema", "pg_catalog", "public");
    }

    static void tables(Connection connection) throws SQLException {
        var meta = connection.getMetaData();
        expectAmong("table types", rows(meta.getTableTypes(), "TABLE_TYPE"), "TABLE", "VIEW");
        var tables = meta.getTables(null, "public", "%", new String[] {"TABLE", "VIEW", "MATERIALIZED VIEW"});
        expectRows("tables", rows(tables, "TABLE_SCHEM", "TABLE_NAME", "TABLE_TYPE", "REMARKS"),
                "public|kinds|TABLE|null", "public|sales|TABLE|null", "public|big_sales|VIEW|null");
        expectRows("any type", rows(meta.getTables(null, null, "sales", null), "TABLE_TYPE"), "TABLE");
    }

    static void columns(Connection connection) throws SQLException {
        var meta = connection.getMetaData();
        expectRows("sales",
                rows(meta.getColumns(null, "public", "sales", "%"),
                        "ORDINAL_POSITION", "COLUMN_NAME", "TYPE_NAME", "IS_NULLABLE", "COLUMN_DEF"),
                "1|order_id|int8|NO|null", "2|line_no|int4|NO|null", "3|day|date|YES|null",
                "4|amount|numeric|YES|null", "5|note|text|YES|null");
        expectRows("amount",
                rows(meta.getColumns(null, "public", "%", "amount"), "TABLE_NAME", "COLUMN_SIZE", "DECIMAL_DIGITS"),
                "big_sales|12|2", "sales|12|2");
        expect("kinds", String.join(" ", rows(meta.getColumns(null, "public", "kinds", null), "TYPE_NAME")),
                "int4 bool int2 int4 int8 float4 float8 numeric text bytea date time timestamp timestamptz interval"
                        + " _int4 _text");
        expectRows("an array", rows(meta.getColumns(null, "public", "kinds", "words"), "DATA_TYPE"), "" + Types.ARRAY);
    }

    static void primaryKeys(Connection connection) throws SQLException {
        var meta = connection.getMetaData();
        expectRows("sales", rows(meta.getPrimaryKeys(null, "public", "sales"), "PK_NAME", "KEY_SEQ", "COLUMN_NAME"),
                "sales_pkey|1|order_id", "sales_pkey|2|line_no");
        expectRows("big_sales", rows(meta.getPrimaryKeys(null, "public", "big_sales"), "COLUMN_NAME"));
    }

    static void foreignKeys(Connection connection) throws SQLException {
        var meta = connection.getMetaData();
        expectRows("imported", rows(meta.getImportedKeys(null, "public", "sales"), "FK_NAME"));
        expectRows("exported", rows(meta.getExportedKeys(null, "public", "sales"), "FK_NAME"));
    }

    static void indexes(Connection connection) throws SQLException {
        var indexes = connection.getMetaData().getIndexInfo(null, "public", "sales", false, true);
        expectRows("sales", rows(indexes, "INDEX_NAME", "NON_UNIQUE", "ORDINAL_POSITION", "COLUMN_NAME"),
                "sales_pkey|false|1|order_id", "sales_pkey|false|2|line_no");
    }

    static void types(Connection connection) throws SQLException {
        expectAmong("types", rows(connection.getMetaData().getTypeInfo(), "TYPE_NAME", "DATA_TYPE"),
                "int8|" + Types.BIGINT, "numeric|" + Types.NUMERIC, "text|" + Types.VARCHAR,
                "timestamptz|" + Types.TIMESTAMP, "interval|" + Types.OTHER, "_int4|" + Types.ARRAY);
    }

    static void keywords(Connection connection) throws SQLException {
        expectAmong("keywords", List.of(connection.getMetaData().getSQLKeywords().split(",")), "ilike", "limit");
    }

    static void privileges(Connection connection) throws SQLException {
        var privileges = connection.getMetaData().getTablePrivileges(null, "public", "sales");
        expectAmong("privileges", rows(privileges, "TABLE_NAME", "PRIVILEGE"), "sales|SELECT");
    }

    static void routines(Connection connection) throws SQLException {
        var meta = connection.getMetaData();
        expectRows("procedures", rows(meta.getProcedures(null, "public", "%"), "PROCEDURE_NAME"));
        expectRows("functions", rows(meta.getFunctions(null, "public", "%"), "FUNCTION_NAME"));
    }

    static List<String> describe(ResultSetMetaData meta) throws SQLException {
        var columns = new ArrayList<String>();
        for (int at = 1; at <= meta.getColumnCount(); at++) {
            columns.add(meta.getColumnLabel(at) + "|" + meta.getColumnTypeName(at) + "|" + meta.getColumnClassName(at));
        }
        return columns;
    }

    static void resultMetadata(Connection connection) throws SQLException {
        var statement = connection.prepareStatement("SELECT *, amount::float8 AS rough FROM sales WHERE order_id = ?");
        String[] expected = {
            "order_id|int8|java.lang.Long", "line_no|int4|java.lang.Integer", "day|date|java.sql.Date",
            "amount|numeric|java.math.BigDecimal", "note|text|java.lang.String", "rough|float8|java.lang.Double",
        };
        expectRows("before running", describe(statement.getMetaData()), expected);
        expect("parameter", statement.getParameterMetaData().getParameterTypeName(1), "int8");
        statement.setLong(1, 1);
        var meta = statement.executeQuery().getMetaData();
        expectRows("after running", describe(meta), expected);
        expect("precision and scale", List.of(meta.getPrecision(4), meta.getScale(4)), List.of(12, 2));
    }

    /** The row of `kinds` under the cursor, read with each type's own getter. */
    static List<Object> kind(ResultSet row) throws SQLException {
        return List.of(row.getBoolean("flag"), row.getShort("small"), row.getInt("whole"), row.getLong("big"),
                row.getFloat("single"), row.getDouble("wide"), row.getBigDecimal("exact").toPlainString(),
                row.getString("label"), HexFormat.of().formatHex(row.getBytes("bytes")),
                row.getObject("day", LocalDate.class), row.getObject("clock", LocalTime.class),
                row.getObject("stamp", LocalDateTime.class),
                row.getObject("instant", OffsetDateTime.class).toInstant(), row.getString("span"),
                Arrays.asList((Object[]) row.getArray("numbers").getArray()),
                Arrays.asList((Object[]) row.getArray("words").getArray()));
    }

    /** From its sixth run on, the driver names a statement and asks for binary results. */
    static void values(Connection connection) throws SQLException {
        String[] expected = {
            "[true, 1, 2, 3, 1.5, 0.1, 12345.67800000, plain, 0102, 2024-02-29, 12:34:56, 2024-02-29T12:34:56,"
                    + " 2024-07-01T10:00:00Z, 1 day 02:03:04, [1, 2, 3], [a, b]]",
            "[false, -32768, -2147483648, -9223372036854775808, -Infinity, NaN, -0.00000001, , , 0001-01-01, 00:00,"
                    + " 1999-12-31T23:59:59.999999, 1969-12-31T23:59:59.500Z, -3 days -00:00:01.5, [], []]",
            "[true, 32767, 2147483647, 9223372036854775807, NaN, Infinity, 999999999999.99999999,"
                    + " it's \"Gr\u00fc\u00dfe\", \u65e5\u672c \\ \ud83c\udf0a, 00ff5c27, 9999-12-31, 23:59:59.999999,"
                    + " 9999-12-31T23:59:59.999999, 9999-12-30T12:00:00Z, 1 year 2 mons, [-1, null, 2147483647],"
                    + " [a,b, null, NULL, , say \"hi\", back\\slash, {\u00e9}]]",
            "[false, 0, 0, 0, -0.25, 1.0E-300, 0.00000000, NULL, 00, 1969-12-31, 00:00:00.000001, 1900-01-01T00:00,"
                    + " 2024-10-27T01:30:00Z, 00:00:00, [null], [null]]",
        };
        var statement = connection.prepareStatement("SELECT * FROM kinds ORDER BY id");
        for (int run = 1; run <= 10; run++) {
            try (var result = statement.executeQuery()) {
                for (var row : expected) {
                    expect("another row", result.next(), true);
                    expect("run " + run, kind(result).toString(), row);
                }
                expect("the row of NULLs", result.next(), true);
                for (int at = 2; at <= result.getMetaData().getColumnCount(); at++) {
                    expect("run " + run + ", column " + at, result.getObject(at), null);
                }
            }
        }
    }

    static void parameters(Connection connection) throws SQLException {
        var statement = connection.prepareStatement(
                "SELECT s.* FROM sales s, kinds k WHERE s.order_id = ? AND s.line_no = ? AND s.note = ?"
                        + " AND s.amount = ? AND s.day = ? AND k.stamp = ? AND k.instant = ?"
                        + " AND k.whole = coalesce(?, 2)");
        for (int run = 1; run <= 10; run++) {
            // The second line of an order, as fixture.sql makes it.
            int i = 4 * run + 1;
            var day = LocalDate.of(2024, 1, 1).plusDays(run);
            var amount = BigDecimal.valueOf(i * 37, 2);
            var note = "note " + i % 7;
            statement.setLong(1, run + 1);
            statement.setInt(2, 2);
            statement.setString(3, note);
            statement.setBigDecimal(4, amount);
            statement.setDate(5, Date.valueOf(day));
            statement.setTimestamp(6, Timestamp.valueOf("2024-02-29 12:34:56"));
            statement.setTimestamp(7, Timestamp.valueOf("2024-07-01 12:00:00"));
            statement.setNull(8, Types.INTEGER);
            expectRows("run " + run, rows(statement.executeQuery(), "order_id", "line_no", "day", "amount", "note"),
                    (run + 1) + "|2|" + day + "|" + amount + "|" + note);
        }
    }

    static void fetchSize(Connection connection) throws SQLException {
        connection.setReadOnly(true);
        connection.setTransactionIsolation(Connection.TRANSACTION_REPEATABLE_READ);
        expect("isolation", connection.getTransactionIsolation(), Connection.TRANSACTION_REPEATABLE_READ);
        connection.setAutoCommit(false);
        var statement = connection.createStatement();
        statement.setFetchSize(300);
        var sql = "SELECT * FROM sales ORDER BY order_id, line_no";
        int i = 0;
        for (var result = statement.executeQuery(sql); result.next(); i++) {
            expect("key", result.getLong(1) + "|" + result.getInt(2), (i / 4 + 1) + "|" + (i % 4 + 1));
            if (i == 1000) {
                expectUsable(connection);
            }
        }
        expect("rows", i, 5000);
        connection.commit();

        expect("first row of an abandoned result", statement.executeQuery(sql).next(), true);
        connection.rollback();
        statement.setMaxRows(2);
        expectRows("setMaxRows", rows(statement.executeQuery(sql), "line_no"), "1", "2");
    }

    static void timeout(Connection connection) throws SQLException {
        expect("isValid before", connection.isValid(10), true);
        try (var statement = connection.createStatement()) {
            statement.setQueryTimeout(1);
            statement.executeQuery("SELECT sum(a.amount * b.amount + c.amount) FROM sales a, sales b, sales c");
            throw new AssertionError("the slow query was not cancelled");
        } catch (SQLException error) {
            expect("SQLSTATE of " + error, error.getSQLState(), "57014");
        }
        expect("isValid after", connection.isValid(10), true);
        expectUsable(connection);
    }
}
