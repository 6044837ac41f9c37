use crate::support::*;

fn sqlite(setup: &str, table: &str) -> (rusqlite::Connection, Project) {
    let project = Project::new(&format!("[sources.db]\nurl = 'sqlite:shop.db'\n{table}"));
    let connection = rusqlite::Connection::open(project.path("shop.db")).unwrap();
    connection.execute_batch(setup).unwrap();
    (connection, project)
}

#[test]
fn every_way_of_writing_a_date_lands_on_its_day() {
    for declared in ["TEXT", "DATETIME", ""] {
        let (_, project) = sqlite(
            &format!(
                "CREATE TABLE sales (day {declared});
                 INSERT INTO sales VALUES ('2025-02-28 23:59:59.9999999'), ('2025-03-01'), ('2025-03-01 00:00:00'), ('2025-03-01T08:00'), (NULL)"
            ),
            &windowed_sales(""),
        );
        project.refresh();
        assert_eq!(project.filled_partitions(), "2025-02:1 2025-03-01:3 undated:1", "{declared}");
    }
    let (_, project) = sqlite(
        "CREATE TABLE sales (day DATETIME); INSERT INTO sales VALUES (unixepoch('2025-03-01')), (julianday('2025-03-01 12:00'))",
        &windowed_sales(""),
    );
    project.refresh();
    assert_eq!(project.filled_partitions(), "2025-03-01:2");
}

#[test]
fn stamps_finer_than_those_stored_load_once() {
    let (source, project) = sqlite(
        "CREATE TABLE t (note TEXT, at TEXT); INSERT INTO t VALUES ('first', '2025-03-01 10:00:00.123456789')",
        "[tables.t]\nsource = 'db'\nfrom = 't'\nwatermark = 'at'",
    );
    project.refresh();
    (0..2).for_each(|_| project.assert_idle());
    source.execute_batch("INSERT INTO t VALUES ('second', '2025-03-01 10:00:00.123456999')").unwrap();
    project.refresh();
    assert_eq!(project.rows("SELECT note FROM t ORDER BY 1"), ["first", "second"]);
}

#[test]
fn changes_are_found_and_live_rows_read() {
    let (source, project) = sqlite(
        "CREATE TABLE sales (id INTEGER PRIMARY KEY, day DATE, amount DECIMAL(8, 2), note TEXT COLLATE NOCASE, updated_at DATETIME);
         INSERT INTO sales VALUES (1, '2024-05-01', 0.1 + 0.2, 'a', '2024-05-01'), (2, '2025-03-18', 2, 'a', '2025-03-18'), (3, '2025-03-18', 3, 'a', '2025-03-18')",
        &windowed_sales(&format!("{DETECT}\nreal_time = true")),
    );
    project.refresh();
    project.assert_idle();
    source.execute_batch("UPDATE sales SET day = '2024-06-01' WHERE id = 2; INSERT INTO sales VALUES (4, '2025-03-21', 4, 'A', NULL), (5, '2025-03-21', 5, 'a', NULL)").unwrap();
    project.refresh();
    assert_eq!(project.filled_partitions(), "2024:2 2025-03-18:1");
    assert_eq!(project.rows("SELECT count(*), sum(amount) FROM sales WHERE note = 'a'"), ["4|10.3"]);
}

#[test]
fn a_value_of_the_wrong_kind_is_named() {
    let (source, project) = sqlite(
        "CREATE TABLE sales (day DATE, quantity INTEGER, loose); INSERT INTO sales VALUES ('2025-03-19', 1, 1)",
        &windowed_sales(""),
    );
    project.refresh();
    source.execute_batch("INSERT INTO sales VALUES ('2025-03-19', 2, 'now text')").unwrap();
    project.refresh();
    assert_eq!(project.rows("SELECT loose FROM sales ORDER BY 1"), ["1", "now text"]);
    source.execute_batch("UPDATE sales SET quantity = 'many'").unwrap();
    assert_mentions(project.refresh_error(), &["`quantity`", "`many`", "types"]);
    source.execute_batch("UPDATE sales SET quantity = 1, day = 'soon'").unwrap();
    assert_mentions(project.refresh_error(), &["`day`", "`soon`"]);
    std::fs::remove_file(project.path("shop.db")).unwrap();
    assert_mentions(project.refresh_error(), &["shop.db"]);
}

#[test]
fn integers_are_compared_as_integers_however_they_are_stored() {
    let (source, project) = sqlite(
        "CREATE TABLE t (id TEXT, zip); INSERT INTO t VALUES ('8', 12345), ('9', 12345)",
        "[tables.t]\nsource = 'db'\nfrom = 't'\nwatermark = 'id'\nlookback = '0 seconds'\ntypes = { id = 'bigint' }",
    );
    project.refresh();
    project.assert_idle();
    source.execute_batch("INSERT INTO t VALUES ('10', '01234')").unwrap();
    project.refresh();
    assert_eq!(project.rows("SELECT * FROM t WHERE id > 8 ORDER BY 1"), ["9|12345", "10|01234"]);

    let (_, project) = sqlite(
        "CREATE TABLE sales (day INTEGER); INSERT INTO sales VALUES (20250301), ('')",
        &windowed_sales("complete_periods_only = true"),
    );
    project.refresh();
    assert_eq!(project.filled_partitions(), "2025-03-01:1 undated:1");
}

#[test]
fn a_float_in_a_decimal_column_is_read_as_it_was_written() {
    let project = Project::new("[sources.db]\nurl = 'sqlite:db'\n[tables.t]\nsource = 'db'\nfrom = 't'");
    let database = rusqlite::Connection::open(project.path("db")).unwrap();
    database
        .execute_batch(
            "CREATE TABLE t (a decimal(18, 2)); INSERT INTO t VALUES (-1.15), (0.1 + 0.2), (7), (99999999999999.95)",
        )
        .unwrap();
    project.refresh();
    assert_eq!(project.rows("FROM t ORDER BY a"), ["-1.15", "0.3", "7", "99999999999999.95"]);
    database.execute_batch("INSERT INTO t VALUES (1.005)").unwrap();
    assert_mentions(project.refresh_error(), &["1.005", "too many digits"]);
}
