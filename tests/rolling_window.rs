use tidemill::{DateRange, ErrorKind, Load, RefreshOptions};

use crate::support::*;

fn range(from: &str, to: &str) -> RefreshOptions {
    RefreshOptions { range: Some(DateRange { start: day(from), end: day(to) }), ..RefreshOptions::default() }
}

#[test]
fn the_worked_example_rolls_on_without_reading_the_archive() {
    let database = Database::new();
    database.run(
        "CREATE TABLE sales AS SELECT day::date FROM generate_series(DATE '2017-06-01', '2022-01-02', '1 day') day",
    );
    let project = Project::on(&database, &windowed_sales("").replace("1 year", "3 years").replace("5 days", "1 day"));
    project.set_day("2021-02-02");
    project.refresh();
    assert_eq!(
        project.rows("SELECT name, mode, range_start, range_end, row_count FROM system.partitions"),
        [
            "2018|archive|2018-01-01|2019-01-01|365",
            "2019|archive|2019-01-01|2020-01-01|365",
            "2020|archive|2020-01-01|2021-01-01|366",
            "2021-01|archive|2021-01-01|2021-02-01|31",
            "2021-02-01|archive|2021-02-01|2021-02-02|1",
            "2021-02-02|import|2021-02-02|2021-02-03|1",
            "future|import|2021-02-03|NULL|334",
        ]
    );
    database.run("DELETE FROM sales WHERE day < '2021-02-02'");
    project.set_day("2021-04-01");
    assert_eq!(project.refresh().rows_read, 335);
    assert_eq!(project.filled_partitions(), "2018:365 2019:365 2020:366 2021-Q1:90 2021-04-01:1 future:276");
    project.set_day("2022-01-02");
    project.refresh();
    assert_eq!(project.filled_partitions(), "2019:365 2020:366 2021:365 2022-01-01:1 2022-01-02:1");
}

#[test]
fn complete_periods_and_integer_days() {
    let database = sales_database();
    database.run("ALTER TABLE sales ALTER day TYPE int USING to_char(day, 'YYYYMMDD')::int");
    let project = Project::on(&database, &windowed_sales("complete_periods_only = true").replace("5 days", "1 month"));
    project.refresh();
    assert_eq!(project.filled_partitions(), "2024:3660 2025-01:310 2025-02:280");
    project.edit_model("complete_periods_only = true", "");
    database.run("INSERT INTO sales (id, day) VALUES (9001, 1742428800)");
    assert_mentions(project.refresh_error(), &["`day`", "1742428800", "yyyymmdd"]);
}

#[test]
fn the_window_neither_moves_back_nor_into_the_future() {
    let database = sales_database();
    let project = Project::on(&database, &windowed_sales(""));
    project.refresh();
    let as_of = |text| project.model().refresh(&RefreshOptions { as_of: Some(day(text)), ..RefreshOptions::default() });
    assert_mentions(as_of("2025-03-21").unwrap_err(), &["2025-03-21", "future"]);
    let report = as_of("2024-02-01").unwrap();
    assert_eq!(report.version, None);
    assert_mentions(&report.warnings[0], &["never moves back"]);
}

#[test]
fn a_range_is_a_sample_at_first_and_a_reload_later() {
    let database = sales_database();
    let project = Project::on(&database, &windowed_sales(DETECT));
    project.refresh_with(&range("2025-02-10", "2025-03-02"));
    assert_eq!(project.filled_partitions(), "2025-02:280 2025-03-01:10");
    database.run("UPDATE sales SET amount = 0, updated_at = clock_timestamp() WHERE day = '2025-02-03'");
    assert_eq!(project.refresh().rows_read, 4450 - 290 + 10 + 140);
    project.assert_same(&database, ALL_SALES);

    database.run("UPDATE sales SET amount = 1 WHERE day = '2025-01-05'; UPDATE sales SET amount = 2, updated_at = clock_timestamp() WHERE id IN (1, 4450)");
    assert_eq!(project.refresh_with(&range("2025-01-05", "2025-01-06")).rows_read, 310);
    // No bookmark has passed what the ranged load left out.
    project.refresh();
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn dropping_most_of_the_table_needs_consent() {
    let database = sales_database();
    let project = Project::on(&database, &windowed_sales(""));
    project.refresh();
    project.set_day("2028-01-01");
    assert_mentions(project.refresh_error(), &["would drop 4450 of its 4450 rows", "--discard-archive"]);
    project.set_day("2025-03-20");
    project.edit_model("tables.sales]", "tables.renamed]");
    project.edit_model("tables.sales.", "tables.renamed.");
    assert_eq!(project.refresh_error().kind(), ErrorKind::WouldLoseArchive);
    project.refresh_with(&RefreshOptions { discard_archive: true, ..RefreshOptions::default() });
    assert_eq!(project.rows("SELECT DISTINCT table_name FROM system.partitions"), ["renamed"]);
}

#[test]
fn deletes_in_the_archive_can_be_followed() {
    let database = sales_database();
    let project = Project::on(&database, &windowed_sales("archive_deletes = 'follow'"));
    project.refresh();
    database.run("DELETE FROM sales WHERE id < 100");
    project.refresh_with(&load(Load::Full));
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn a_changed_policy_keeps_every_row() {
    let database = sales_database();
    let project = Project::on(&database, &windowed_sales(DETECT).replace("1 year", "2 months"));
    project.refresh();
    for (from, to) in [
        ("2 months", "2 years"),
        ("5 days", "100 days"),
        ("100 days", "1 quarter"),
        ("1 quarter", "1 day"),
        ("2 years", "500 days"),
    ] {
        project.edit_model(from, to);
        project.refresh();
        project.assert_same(&database, ALL_SALES);
    }
}

#[test]
fn a_finer_archive_keeps_the_periods_that_are_stored() {
    let database = sales_database();
    let project = Project::on(&database, &windowed_sales(""));
    project.refresh();
    database.run("DELETE FROM sales WHERE id < 2000");
    project.edit_model("1 year", "12 months");
    assert_eq!(project.refresh().rows_read, 50);
    assert!(project.filled_partitions().starts_with("2024:3660 2025-01:310"));
    project.edit_model("refresh =", "real_time = true\nrefresh =");
    assert_mentions(project.model().refresh(&range("2025-01-01", "2025-01-02")).unwrap_err(), &["without --range"]);
}

#[test]
fn a_poll_query_decides_what_is_reloaded() {
    let database = sales_database();
    database.run("CREATE TABLE loads (day date, batch int)");
    let project = Project::on(
        &database,
        &windowed_sales("poll = 'SELECT max(batch) FROM loads WHERE day >= :RangeStart AND day < :RangeEnd'"),
    );
    project.refresh();
    database.run("UPDATE sales SET amount = 0 WHERE day = '2025-03-18'");
    project.assert_idle();
    database.run("INSERT INTO loads VALUES ('2025-03-18', 1)");
    assert_eq!(project.refresh().rows_read, 10);
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn a_dry_run_shows_the_statements_that_the_source_then_gets() {
    let (database, proxy) = (sales_database(), Proxy::start());
    let project = Project::new(&format!(
        "[sources.db]\nurl = '{}'\nmax_parallel_reads = 1\n{}",
        database.url_at(proxy.port),
        windowed_sales("")
    ));
    for today in ["2025-03-20", "2025-04-06"] {
        project.set_day(today);
        let stored = project.stored_files("versions");
        let steps = project.model().dry_run(&RefreshOptions::default()).unwrap();
        assert_eq!(project.stored_files("versions"), stored);
        proxy.set(Fault::None);
        project.refresh();
        let statements: Vec<&str> = steps.iter().filter_map(|step| step.sql.as_deref()).collect();
        assert_eq!(proxy.sent().matches("COPY (").count(), statements.len());
        assert_mentions(proxy.sent(), &statements);
        assert_mentions(statements.concat(), &["\"day\" >= DATE '202", "\"day\" IS NULL"]);
        assert_eq!(
            steps.iter().any(|step| step.action == "merge" && step.partitions == ["2025-Q1"]),
            today == "2025-04-06"
        );
    }
}
