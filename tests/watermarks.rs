use chrono::TimeDelta;
use tidemill::{Load, RefreshOptions, Status};

use crate::support::*;

fn by(column: &str, source: &str, table: &str) -> (Database, Project) {
    let database = sales_database();
    let project = Project::on(
        &database,
        &format!("{source}\n[tables.sales]\nsource = 'db'\nfrom = 'sales'\nwatermark = '{column}'\n{table}"),
    );
    assert_mentions(project.refresh().reason, &["first load"]);
    (database, project)
}

#[test]
fn only_a_full_load_removes_deleted_rows() {
    let (database, project) = by("id", "", "");
    project.assert_idle();
    database.run("INSERT INTO sales (id) SELECT generate_series(9001, 9005)");
    assert_eq!(project.refresh().rows_read, 5);
    database.run("DELETE FROM sales WHERE id <= 100");
    project.refresh();
    project.assert_idle();
    assert_eq!(project.rows("SELECT count(*) FROM sales"), ["4455"]);
    assert_eq!(project.model().verify(false, &RefreshOptions::default()).unwrap().findings[0].status, Status::Purged);
    assert_mentions(project.refresh_with(&load(Load::Full)).reason, &["full load was asked for"]);
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn a_source_and_a_table_choose_what_each_load_does() {
    for (source, table, kind, updates) in [
        ("", "", Load::Incremental, true),
        ("", "", Load::Quick, false),
        ("on_incremental = 'add_only'", "", Load::Incremental, false),
        ("on_quick = 'add_and_update'", "", Load::Quick, true),
        ("on_quick = 'add_and_update'", "on_quick = 'add_only'", Load::Quick, false),
    ] {
        let (database, project) = by("updated_at", source, table);
        database.run("UPDATE sales SET amount = -1, updated_at = '2025-03-21' WHERE id = 5; INSERT INTO sales VALUES (9001, NULL, 1, '', '2025-03-21')");
        project.refresh_with(&load(kind));
        assert_eq!(
            project.rows("SELECT count(*), min(amount) < 0 FROM sales"),
            [format!("4451|{updates}")],
            "{source} {table}"
        );
    }
}

#[test]
fn a_range_is_checked_until_one_check_is_made_after_the_lookback() {
    let (database, project) = by("id", "", "lookback = '2 hours'");
    database.run("INSERT INTO sales (id) VALUES (9001)");
    project.refresh();
    project.pass(TimeDelta::days(30));
    database.run("INSERT INTO sales (id) VALUES (8001)");
    project.refresh();
    project.assert_same(&database, ALL_SALES);
    database.run("INSERT INTO sales (id) VALUES (8002)");
    project.assert_idle();

    let differing = project.model().verify(true, &RefreshOptions::default()).unwrap().findings;
    assert_eq!((differing[0].status, differing[0].missing_rows), (Status::Repaired, 1));
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn many_small_refreshes_leave_the_table_as_small_as_a_fresh_load() {
    let (database, project) = by("updated_at", "", "lookback = '10 minutes'");
    let bytes = |project: &Project| project.rows("SELECT sum(bytes) FROM system.partitions")[0].parse::<f64>().unwrap();
    for round in 0..120 {
        database.run(&format!(
            "UPDATE sales SET amount = amount + 1, updated_at = TIMESTAMP '2025-03-21' + INTERVAL '{round} minutes' WHERE id % 400 = {round};
             INSERT INTO sales SELECT 10000 + {round} * 20 + n, '2025-03-21', n, 'new', TIMESTAMP '2025-03-21' + INTERVAL '{round} minutes' FROM generate_series(1, 20) n"
        ));
        project.pass(TimeDelta::minutes(5));
        project.refresh();
    }
    project.assert_same(&database, ALL_SALES);
    assert!(project.stored_files("data").len() <= 10, "{:?}", project.stored_files("data"));
    let fresh = Project::on(&database, "[tables.sales]\nsource = 'db'\nfrom = 'sales'\nwatermark = 'updated_at'");
    fresh.refresh();
    assert!(bytes(&project) <= 1.2 * bytes(&fresh), "{} against {}", bytes(&project), bytes(&fresh));
}

#[test]
fn without_a_key_an_edit_replaces_and_a_purge_does_not() {
    let (database, project) = by("day", "", "key = []");
    database.run("UPDATE sales SET amount = -1 WHERE id = 5; DELETE FROM sales WHERE id = 15");
    project.refresh();
    assert_eq!(project.rows("SELECT count(*), min(amount) FROM sales"), ["4450|-1"]);
}
