use tidemill::{ErrorKind, RefreshOptions};

use crate::support::*;

const WHOLE: &str = "[tables.t]\nsource = 'db'\nfrom = 't'\n";

#[test]
fn every_common_type_is_exact() {
    let cases = [
        ("bool", "true", "true"),
        ("smallint", "-32768", "-32768"),
        ("bigint", "9223372036854775807", "9223372036854775807"),
        ("real", "1.1", "1.1"),
        ("float8", "-1e300", "-1e300"),
        ("numeric(38, 10)", "-1234567890123456789012345678.0123456789", "-1234567890123456789012345678.0123456789"),
        (
            "numeric(60, 1)",
            "12345678901234567890123456789012345678901234567890.5",
            "12345678901234567890123456789012345678901234567890.5",
        ),
        ("numeric(5, -2)", "12300", "12300"),
        ("numeric", "0.00000000000000000000012", "0.00000000000000000000012"),
        ("numeric", "1e30", "1000000000000000000000000000000"),
        ("money", "12.34", "12.34"),
        ("varchar(9)", "naïve 😀", "naïve 😀"),
        ("char(5)", "ab", "ab"),
        ("bytea", r"\x00ff", "00ff"),
        ("date", "9999-12-31", "9999-12-31"),
        ("time", "23:59:59.999999", "23:59:59.999999"),
        ("timestamp", "9999-12-31 23:59:59.999998", "9999-12-31 23:59:59.999998"),
        ("timestamptz", "0001-01-01 12:00:00+02", "0001-01-01 10:00:00+00"),
        ("interval", "1 month 2 days 3 seconds", "1 mons 2 days 3.000000000 secs"),
        ("uuid", "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        ("json", r#"{"a":  1}"#, r#"{"a":  1}"#),
        ("jsonb", r#"{"a":  1}"#, r#"{"a": 1}"#),
        ("mood", "happy", "happy"),
        ("price", "1.5", "1.5"),
        ("inet", "127.0.0.1/8", "127.0.0.1/8"),
        ("int4range", "[1,3]", "[1,4)"),
        ("int[]", "{1,NULL,3}", "[1, NULL, 3]"),
        ("text[]", "{}", "[]"),
        ("mood[]", "{sad}", "[sad]"),
        ("price[]", "{1.25}", "[1.25]"),
        ("numeric[]", "{7,1.255}", "[7.000, 1.255]"),
        ("uuid[]", "{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}", "[a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11]"),
    ];
    let database = Database::new();
    let columns = cases
        .iter()
        .enumerate()
        .map(|(at, (kind, value, _))| format!("'{value}'::{kind} AS c{at}"))
        .collect::<Vec<_>>()
        .join(", ");
    database.run(&format!(
        "CREATE TYPE mood AS ENUM ('sad', 'happy'); CREATE DOMAIN price AS numeric(6, 2);
         CREATE TABLE t AS SELECT 1 AS id, {columns}; INSERT INTO t (id) VALUES (2)"
    ));
    let project = Project::on(&database, &format!("{WHOLE}watermark = 'id'"));
    project.refresh();
    let rows = project.rows("SELECT * FROM t ORDER BY id");
    for ((kind, _, expected), actual) in cases.iter().zip(rows[0].split('|').skip(1)) {
        assert_eq!(actual, *expected, "{kind}");
    }
    assert_eq!(rows[1], format!("2{}", "|NULL".repeat(cases.len())));
    project.assert_idle();
    assert!(!project.model().verify(false, &RefreshOptions::default()).unwrap().findings[0].needs_repair());
}

#[test]
fn a_bare_numeric_is_never_rounded() {
    for values in [["7", "1.255", "123456789012345678901234567890.123456789012"], ["1.255", "7", "0.1"]] {
        let database = Database::new();
        database.run("CREATE TABLE t (id serial PRIMARY KEY, amount numeric)");
        let project = Project::on(&database, &format!("{WHOLE}watermark = 'id'"));
        for value in values {
            database.run(&format!("INSERT INTO t (amount) VALUES ({value})"));
            project.refresh();
            assert_eq!(
                project.rows("SELECT amount FROM t ORDER BY id"),
                database.rows("SELECT amount FROM t ORDER BY id")
            );
        }
    }
}

#[test]
fn values_without_an_equal_are_counted_and_never_become_zero() {
    let database = Database::new();
    database.run(
        "CREATE TABLE t AS SELECT 'NaN'::numeric AS amount, 'infinity'::date AS until, '-infinity'::timestamp AS since",
    );
    let project = Project::on(&database, WHOLE);
    let warnings = project.model().refresh(&RefreshOptions::default()).unwrap().warnings;
    assert_mentions(warnings.concat(), &["`amount`: 1 NaN", "`until`: 1", "`since`: 1"]);
    assert_eq!(project.rows("SELECT * FROM t"), ["NULL|9999-12-31|0001-01-01 00:00:00"]);
}

#[test]
fn columns_filter_and_types_shape_a_table_with_awkward_names() {
    let database = Database::new();
    database.run(r#"CREATE SCHEMA "My Data"; CREATE TABLE "My Data"."Or""der's" AS SELECT n AS "Zip ""Code""", n AS "Amount", n AS hidden FROM generate_series(1, 5) n"#);
    let table = r#"[tables.Orders]
source = 'db'
from = "My Data.Or\"der's"
columns = ['Zip "Code"', 'amount']
types = { 'Zip "Code"' = 'text' }
filter = 'hidden > 3 -- not the first ones'"#;
    let project = Project::on(&database, table);
    project.refresh();
    assert_eq!(
        project.rows(r#"SELECT "Zip ""Code""" || '!', Amount + amount + "Amount" FROM Orders ORDER BY 1"#),
        ["4!|12", "5!|15"]
    );
    let schema = project.model().query("SELECT *, amount AS total FROM orders").unwrap().schema();
    assert_eq!(
        schema.fields().iter().map(|field| field.name().as_str()).collect::<Vec<_>>(),
        ["Zip \"Code\"", "Amount", "total"]
    );
}

#[test]
fn a_large_table_without_a_window_is_read_in_slices() {
    let (database, proxy) = (Database::new(), Proxy::start());
    database.run("CREATE TABLE t AS SELECT n, repeat(md5(n::text), 10) AS filler FROM generate_series(1, 30000) n");
    let project = Project::new(&format!(
        "[sources.db]\nurl = '{}'\nmax_parallel_reads = 3\n{WHOLE}",
        database.url_at(proxy.port)
    ));
    project.refresh();
    assert_eq!(proxy.sent().matches("ctid >=").count(), 3);
    project.assert_same(&database, "SELECT * FROM t");
    assert_eq!(project.model().refresh(&RefreshOptions::default()).unwrap().version, None);
}

#[test]
fn sslmode_means_what_it_does_to_libpq() {
    let database = Database::new();
    database.run("CREATE ROLE tls_only LOGIN SUPERUSER; CREATE ROLE plain_only LOGIN SUPERUSER; CREATE TABLE t AS SELECT 1 AS one");
    let (port, folder) = (server().port, server().folder.display());
    for (who, settings, refusal) in [
        ("tls_only@localhost", "sslmode=disable".to_owned(), Some("no encryption")),
        ("tls_only@localhost", "sslmode=allow".to_owned(), None),
        ("tls_only@localhost", String::new(), None),
        ("plain_only@localhost", "sslmode=prefer".to_owned(), None),
        ("plain_only@localhost", "sslmode=require".to_owned(), Some("SSL encryption")),
        ("tls_only@127.0.0.1", "sslmode=require".to_owned(), None),
        ("tls_only@localhost", format!("sslmode=require&sslrootcert={folder}/stranger.crt"), Some("certificate")),
        ("tls_only@localhost", "sslmode=verify-ca".to_owned(), Some("needs a root certificate")),
        ("tls_only@127.0.0.1", format!("sslmode=verify-ca&sslrootcert={folder}/root.crt"), None),
        (
            "tls_only@127.0.0.1",
            format!("sslmode=verify-full&sslrootcert={folder}/root.crt"),
            Some("not valid for name"),
        ),
        ("tls_only@localhost", format!("sslmode=verify-full&sslrootcert={folder}/root.crt"), None),
        ("tls_only@localhost", "sslrootcert=system".to_owned(), Some("certificate")),
        ("tls_only@localhost", "sslmode=required".to_owned(), Some("did you mean `require`")),
    ] {
        let project = Project::new(&format!(
            "[sources.db]\nurl = 'postgres://{who}:{port}/{}?{settings}'\n{WHOLE}",
            database.name
        ));
        match (project.model().refresh(&RefreshOptions::default()), refusal) {
            (Ok(_), None) => {}
            (Err(error), Some(refusal)) => assert_mentions(error, &[refusal]),
            (outcome, _) => panic!("{who} with {settings}: {outcome:?}"),
        }
    }
}

#[test]
fn a_password_is_used_and_never_stored_or_shown() {
    let database = Database::new();
    database.run("CREATE ROLE guarded LOGIN SUPERUSER PASSWORD 'open sesame'; CREATE TABLE t AS SELECT 1 AS one");
    let project = Project::new(&format!(
        "[sources.db]\nurl = 'postgres://guarded@127.0.0.1:${{PORT}}/{}'\npassword = {{ env = 'SECRET' }}\n{WHOLE}",
        database.name
    ));
    let refresh = |password: &str| {
        project
            .command("refresh model.toml")
            .env("PORT", server().port.to_string())
            .env("SECRET", password)
            .output()
            .unwrap()
    };
    let refused = String::from_utf8(refresh("wrong sesame").stderr).unwrap();
    assert!(refused.contains("password authentication failed") && !refused.contains("sesame"), "{refused}");
    assert!(refresh("open sesame").status.success());
    for file in [project.stored_files("versions"), project.stored_files("history")].concat() {
        assert!(!std::fs::read_to_string(file).unwrap().contains("sesame"));
    }
    assert_mentions(
        String::from_utf8_lossy(&project.command("refresh model.toml").output().unwrap().stderr),
        &["`PORT` is not set"],
    );
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    let database = sales_database();
    let project = Project::on(&database, &format!("retries = 0\n{}", windowed_sales(DETECT)));
    project.refresh();
    let closed_port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    for (from, to, expected) in [
        ("from = 'sales'", "from = 'sale'", "no table `sale`: did you mean `sales`?"),
        ("column = 'day'", "column = 'dya'", "`column`: there is no column `dya`: did you mean `day`?"),
        ("column = 'day'", "column = 'note'", "`note` is text"),
        ("from = 'sales'", "filter = 'nope > 1'\nfrom = 'sales'", "column \"nope\" does not exist"),
        ("from = 'sales'", "key = ['ids']\nfrom = 'sales'", "`key`: there is no column `ids`"),
        ("/test", "/missing", "does not exist"),
        (&server().port.to_string(), &closed_port, "cannot connect to 127.0.0.1:"),
    ] {
        project.edit_model(from, to);
        let error = project.refresh_error();
        assert_ne!(error.kind(), ErrorKind::Bug);
        assert_mentions(error, &["table `sales`", expected]);
        project.edit_model(to, from);
    }
    project.assert_idle();
}
