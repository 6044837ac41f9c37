//! The ways in which incremental refresh is known to lose or double rows, each on a real PostgreSQL.

use std::process::Stdio;
use std::time::Duration;

use chrono::TimeDelta;
use tidemill::{ErrorKind, Load, RefreshOptions, Status};

use crate::support::*;

const WATERMARKED: &str = "[tables.sales]\nsource = 'db'\nfrom = 'sales'\nwatermark = 'updated_at'\n";

/// Runs a scenario, after a first load, under each policy and with and without a key.
fn under(policies: &[&str], scenario: impl Fn(&Database, &Project)) {
    for (policy, has_key) in policies.iter().flat_map(|policy| [(policy, true), (policy, false)]) {
        println!("policy: {policy}, key: {has_key}");
        let database = sales_database();
        if !has_key {
            database.run("ALTER TABLE sales DROP CONSTRAINT sales_pkey");
        }
        let project =
            Project::on(&database, &if *policy == WATERMARKED { policy.to_string() } else { windowed_sales(policy) });
        project.refresh();
        scenario(&database, &project);
    }
}

#[track_caller]
fn refresh_and_compare(database: &Database, project: &Project) {
    project.refresh();
    project.assert_same(database, ALL_SALES);
}

fn detecting() -> (Database, Project) {
    let database = sales_database();
    let project = Project::on(&database, &windowed_sales(DETECT));
    project.refresh();
    (database, project)
}

#[test]
fn late_commit() {
    under(&["", DETECT, WATERMARKED], |database, project| {
        let slow = database.session();
        slow.run("BEGIN; INSERT INTO sales VALUES (9001, '2025-03-20', 1, 'slow', '2025-03-20 10:00')");
        database.run("INSERT INTO sales VALUES (9002, '2025-03-20', 2, 'quick', '2025-03-20 10:05')");
        refresh_and_compare(database, project);
        slow.run("COMMIT");
        refresh_and_compare(database, project);
    });
}

#[test]
fn late_commit_of_an_update() {
    for table in [windowed_sales(DETECT), WATERMARKED.to_owned()] {
        let (database, project) = (&sales_database(), &mut None);
        let (project, slow) = (project.insert(Project::on(database, &table)), database.session());
        project.refresh();
        slow.run("BEGIN; UPDATE sales SET amount = 0, updated_at = '2025-03-20 10:00' WHERE id IN (5, 4440)");
        database.run("UPDATE sales SET amount = 1, updated_at = '2025-03-20 10:05' WHERE id IN (6, 4441)");
        refresh_and_compare(database, project);
        slow.run("COMMIT");
        refresh_and_compare(database, project);
        project.assert_idle();
    }
}

#[test]
fn watermark_tie() {
    under(&[DETECT, WATERMARKED], |database, project| {
        for id in 9001..9004 {
            database.run(&format!("INSERT INTO sales VALUES ({id}, '2025-03-20', 1, 'tie', '2025-03-20 10:00')"));
            refresh_and_compare(database, project);
            // The last tie comes after the lookback has run out.
            project.pass(TimeDelta::hours(25));
            project.refresh();
        }
    });
}

#[test]
fn real_twins() {
    under(&["", DETECT, WATERMARKED], |database, project| {
        let twin = "INSERT INTO sales SELECT * FROM sales WHERE id = 4450 LIMIT 1";
        if database.try_rows(twin).is_ok() {
            refresh_and_compare(database, project);
            assert_eq!(project.rows("SELECT count(*) FROM sales WHERE id = 4450"), ["2"]);
        }
    });
}

#[test]
fn fine_stamps() {
    // PostgreSQL's stamps are as fine as the stored ones; sqlite_source has the case of finer ones.
    under(&[DETECT, WATERMARKED], |database, project| {
        database.run("INSERT INTO sales VALUES (9001, '2025-03-20', 1, 'fine', '2025-03-20 10:00:00.123456789')");
        (0..3).for_each(|_| refresh_and_compare(database, project));
        project.assert_idle();
    });
}

#[test]
fn a_stamp_too_fresh_to_prove_anything() {
    for table in [windowed_sales(DETECT), WATERMARKED.to_owned()] {
        let database = sales_database();
        database.run("ALTER TABLE sales ALTER updated_at TYPE date");
        let project = Project::on(&database, &table);
        for amount in 1..4 {
            database
                .run(&format!("UPDATE sales SET amount = {amount}, updated_at = current_date WHERE id IN (5, 4440)"));
            refresh_and_compare(&database, &project);
        }
    }
}

#[test]
fn null_stamp() {
    under(&[DETECT, WATERMARKED], |database, project| {
        database.run(
            "INSERT INTO sales VALUES (9001, '2025-03-19', 1, 'old', NULL), (9002, '2025-03-19', 1, 'stays', NULL)",
        );
        refresh_and_compare(database, project);
        database
            .run("DELETE FROM sales WHERE id = 9001; INSERT INTO sales VALUES (9003, '2025-03-19', 1, 'new', NULL)");
        refresh_and_compare(database, project);
        project.assert_idle();
    });
}

#[test]
fn stamp_in_the_future() {
    under(&[DETECT, WATERMARKED], |database, project| {
        database.run("INSERT INTO sales VALUES (9001, '2025-03-20', 1, 'odd', '2099-01-01')");
        for id in 9002..9005 {
            refresh_and_compare(database, project);
            project.pass(TimeDelta::hours(25));
            project.refresh();
            database.run(&format!("INSERT INTO sales VALUES ({id}, '2025-03-20', 1, 'ordinary', clock_timestamp())"));
        }
        refresh_and_compare(database, project);
    });
}

#[test]
fn null_date() {
    under(&["", DETECT], |database, project| {
        database.run("INSERT INTO sales VALUES (9001, NULL, 1, 'undated', '2025-03-20 10:00')");
        refresh_and_compare(database, project);
        assert!(project.filled_partitions().ends_with(" undated:1"));
        database.run("UPDATE sales SET day = '2025-03-19' WHERE id = 9001");
        refresh_and_compare(database, project);
        assert!(project.rows("SELECT name FROM system.partitions WHERE name = 'undated'").is_empty());
    });
}

#[test]
fn hidden_delete() {
    under(&["", DETECT], |database, project| {
        database.run("DELETE FROM sales WHERE id = 4432");
        refresh_and_compare(database, project);
    });
}

#[test]
fn emptied_day() {
    under(&["", DETECT], |database, project| {
        database.run("DELETE FROM sales WHERE day = '2025-03-18'");
        refresh_and_compare(database, project);
        assert_eq!(project.rows("SELECT row_count FROM system.partitions WHERE name = '2025-03-18'"), ["0"]);
    });
}

#[test]
fn moved_row() {
    for (policy, stamp) in [("", ""), (DETECT, ""), (DETECT, ", updated_at = clock_timestamp()")] {
        let database = sales_database();
        let project = Project::on(&database, &windowed_sales(policy));
        project.refresh();
        for day in
            ["'2025-03-19'", "'2025-03-17'", "'2024-06-01'", "NULL", "'2030-01-01'", "'2025-02-02'", "'2025-03-20'"]
        {
            database.run(&format!("UPDATE sales SET day = {day}{stamp} WHERE id = 5"));
            refresh_and_compare(&database, &project);
        }
    }
}

#[test]
fn edits_to_archived_rows_follow_the_watermark() {
    let (database, project) = detecting();
    database.run(
        "UPDATE sales SET amount = 0, updated_at = clock_timestamp() WHERE id = 7;
         UPDATE sales SET day = '2025-01-15', updated_at = clock_timestamp() WHERE id = 8;
         UPDATE sales SET day = '2001-01-01', updated_at = clock_timestamp() WHERE id = 9;
         INSERT INTO sales VALUES (9001, '2024-05-05', 1, 'backdated', clock_timestamp())",
    );
    assert_eq!(project.refresh().rows_read, 4);
    assert_same_rows(
        project.rows(ALL_SALES),
        database.rows("SELECT * FROM sales WHERE id <> 9"),
        "the rows inside the window",
    );
    project.assert_idle();
}

#[test]
fn only_changed_rows_are_read_whatever_the_types() {
    for (key, stamp) in [
        ("uuid USING md5(id::text)::uuid", "timestamptz"),
        ("text", "timestamp"),
        ("numeric(20, 2)", "timestamp(3)"),
        ("int", "timestamptz"),
    ] {
        let database = sales_database();
        database.run(&format!("ALTER TABLE sales ALTER id TYPE {key}, ALTER updated_at TYPE {stamp}"));
        let project = Project::on(&database, &windowed_sales(DETECT));
        project.refresh();
        project.assert_idle();
        database
            .run("UPDATE sales SET amount = 0, updated_at = '2025-03-21' WHERE day > '2025-03-17' AND note = 'note 1'");
        let report = project.refresh();
        assert_eq!((report.rows_read, report.partitions_changed), (4, 3), "{key}: {report:?}");
        project.assert_same(&database, ALL_SALES);
    }
}

#[test]
fn torn_read() {
    let database = sales_database();
    database.run("INSERT INTO sales SELECT id + 10000 * n, day, amount, note, updated_at FROM sales, generate_series(1, 12) n; ANALYZE sales");
    let project = Project::on(&database, &format!("max_parallel_reads = 4\n{}", windowed_sales("")));
    let (totals, mover) = ("SELECT count(*), count(DISTINCT id), sum(amount) FROM sales", database.session());
    let expected = database.rows(totals);
    let is_done = std::sync::atomic::AtomicBool::new(false);
    let loaded = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(std::sync::atomic::Ordering::Relaxed) {
                mover.run("UPDATE sales SET day = DATE '2024-01-01' + (random() * 444)::int WHERE id <= 300");
            }
        });
        let options = RefreshOptions { discard_archive: true, ..load(Load::Full) };
        let loaded: Vec<_> = (0..3)
            .map(|_| project.model().refresh(&options).and_then(|_| rows_of(&project.model(), totals, PLAIN)))
            .collect();
        is_done.store(true, std::sync::atomic::Ordering::Relaxed);
        loaded
    });
    loaded.into_iter().for_each(|rows| assert_eq!(rows.unwrap(), expected));
}

#[test]
fn outage() {
    under(&["", DETECT], |database, project| {
        database.run(
            "INSERT INTO sales SELECT 9000 + n, DATE '2025-03-20' + n, n, 'missed', TIMESTAMP '2025-03-20 13:00' + n * INTERVAL '1 day'
             FROM generate_series(0, 20) n; DELETE FROM sales WHERE id = 4410",
        );
        project.set_day("2025-04-09");
        refresh_and_compare(database, project);
        assert!(
            project.filled_partitions().starts_with("2024:3660 2025-Q1:801 2025-04-01:1"),
            "{}",
            project.filled_partitions()
        );
    });
}

#[test]
fn half_a_day() {
    under(&["", DETECT], |database, project| {
        project.edit_model("5 days", "1 day");
        project.refresh();
        database.run("INSERT INTO sales VALUES (9001, '2025-03-20', 1, 'evening', NULL)");
        project.set_day("2025-03-21");
        refresh_and_compare(database, project);
    });
}

#[test]
fn purged_source() {
    let (database, project) = detecting();
    let archive = project.rows(ALL_SALES);
    database.run("DELETE FROM sales WHERE day < '2024-07-01'");
    project.refresh();
    let error = project.model().refresh(&load(Load::Full)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WouldLoseArchive);
    assert_mentions(error, &["sales", "1820 archived rows", "1820 of the 3660 in 2024", "--discard-archive"]);

    let verified = project.model().verify(true, &RefreshOptions::default()).unwrap().findings;
    assert_eq!((verified[0].status, verified[0].extra_rows), (Status::Purged, 1820));
    database.run("UPDATE sales SET amount = 0 WHERE day = '2024-12-24'");
    assert_eq!(
        project.model().verify(true, &RefreshOptions::default()).unwrap_err().kind(),
        ErrorKind::WouldLoseArchive
    );

    project.edit_model("from = 'sales'", "from = 'sales'\nfilter = 'amount >= 0'");
    assert_eq!(project.refresh_error().kind(), ErrorKind::WouldLoseArchive);
    assert_same_rows(project.rows(ALL_SALES), archive, "the archive");
    project.refresh_with(&RefreshOptions { discard_archive: true, ..RefreshOptions::default() });
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn reused_keys() {
    for policy in ["", DETECT] {
        let database = sales_database();
        let project = Project::on(&database, &windowed_sales(policy));
        project.refresh();
        database.run("TRUNCATE sales; INSERT INTO sales SELECT n, '2025-03-20', 1, 'anew', clock_timestamp() FROM generate_series(1, 40) n");
        assert_mentions(project.refresh_error(), &["40 archived rows", "reuse", "--discard-archive"]);
        assert_eq!(project.rows("SELECT count(*) FROM sales"), ["4450"]);
    }
}

#[test]
fn keys_reused_after_a_partial_purge() {
    let (database, project) = detecting();
    database.run("UPDATE sales SET day = '2025-03-19', updated_at = clock_timestamp() WHERE day = '2025-03-02'");
    refresh_and_compare(&database, &project);
    database.run("DELETE FROM sales WHERE id <= 2500; INSERT INTO sales SELECT n, '2025-03-20', 1, 'anew', clock_timestamp() FROM generate_series(1, 140) n");
    assert_mentions(project.refresh_error(), &["140 archived rows", "reuse"]);
}

#[test]
fn new_rows_do_not_make_up_for_purged_ones() {
    for table in [windowed_sales(""), WATERMARKED.to_owned()] {
        let database = sales_database();
        let project = Project::on(&database, &table);
        project.refresh();
        database.run("UPDATE sales SET id = id + 9000 WHERE id <= 5");
        assert_mentions(
            project.model().verify(true, &RefreshOptions::default()).unwrap_err(),
            &["5 archived rows would be lost"],
        );
    }
}

#[test]
fn a_key_that_holds_null_is_followed_too() {
    let database = sales_database();
    database.run("UPDATE sales SET note = NULL WHERE id = 4440");
    let project = Project::on(&database, &windowed_sales("").replace("from =", "key = ['id', 'note']\nfrom ="));
    project.refresh();
    database.run("UPDATE sales SET day = '2024-06-01' WHERE id IN (4440, 4441)");
    refresh_and_compare(&database, &project);
}

#[test]
fn turning_detection_on_catches_up_with_the_archive() {
    let database = sales_database();
    let project = Project::on(&database, &windowed_sales("# here"));
    project.refresh();
    database.run("UPDATE sales SET amount = 0 WHERE id = 5");
    project.edit_model("# here", DETECT);
    refresh_and_compare(&database, &project);
    project.assert_idle();
}

#[test]
fn rows_outside_the_window_do_not_make_an_archive_edit_dear() {
    let database = sales_database();
    database.run("ALTER TABLE sales ADD version serial; UPDATE sales SET day = '2001-01-01' WHERE id = 1");
    let project = Project::on(&database, &windowed_sales("detect_changes = 'version'"));
    project.refresh();
    database.run("UPDATE sales SET amount = 0, version = DEFAULT WHERE id = 5");
    assert_eq!(project.refresh().rows_read, 1);
}

#[test]
fn a_key_that_is_not_unique_costs_no_row() {
    let database = sales_database();
    database.run("ALTER TABLE sales DROP CONSTRAINT sales_pkey");
    let project = Project::on(&database, &windowed_sales(DETECT).replace("from =", "key = ['id']\nfrom ="));
    project.refresh();
    database.run("INSERT INTO sales VALUES (7, '2025-03-20', 1, 'twin', clock_timestamp())");
    assert_mentions(project.refresh_error(), &["key (id) is not unique", "(7)"]);
    assert_mentions(project.model().refresh(&load(Load::Full)).unwrap_err(), &["key (id) is not unique", "(7)"]);
}

#[test]
fn quick_then_incremental() {
    let database = sales_database();
    let project = Project::on(&database, WATERMARKED);
    project.refresh();
    database.run("UPDATE sales SET amount = -1, updated_at = '2025-03-20 10:00' WHERE id = 5; INSERT INTO sales VALUES (9001, NULL, 1, '', '2025-03-20 11:00')");
    for _ in 0..3 {
        project.refresh_with(&load(Load::Quick));
        assert_eq!(project.rows("SELECT count(*), min(amount) FROM sales"), ["4451|0.25"]);
        project.pass(TimeDelta::days(2));
    }
    refresh_and_compare(&database, &project);
    project.assert_idle();
}

#[test]
fn zones() {
    for (column, day) in [
        ("instant", "(instant AT TIME ZONE 'Europe/Berlin')::date"),
        ("wall", "(wall AT TIME ZONE 'America/New_York' AT TIME ZONE 'Europe/Berlin')::date"),
    ] {
        let database = Database::new();
        database.run(&format!(
            "ALTER DATABASE {} SET timezone = 'Australia/Sydney';
             CREATE TABLE events AS SELECT row_number() OVER () AS id, instant, instant AT TIME ZONE 'America/New_York' AS wall
             FROM generate_series(TIMESTAMPTZ '2024-03-08 00:00Z', '2024-11-05 00:00Z', '30 minutes') instant
             WHERE extract(month FROM instant) NOT BETWEEN 5 AND 9",
            database.name
        ));
        let project = Project::new(&format!(
            "time_zone = 'Europe/Berlin'\n[sources.db]\nurl = '{}'\ntime_zone = 'America/New_York'\n[tables.events]\nsource = 'db'\nfrom = 'events'\n\
             [tables.events.incremental]\ncolumn = '{column}'\narchive = '300 days'\nrefresh = '2 days'",
            database.url()
        ));
        for as_of in ["2024-03-10", "2024-03-31", "2024-04-01", "2024-10-27", "2024-11-03", "2024-11-06"] {
            assert!(
                project
                    .command(&format!("refresh model.toml --as-of {as_of}"))
                    .env("TZ", "Asia/Tokyo")
                    .output()
                    .unwrap()
                    .status
                    .success()
            );
        }
        let expected = database.rows(&format!("SELECT {day}, count(*) FROM events GROUP BY 1"));
        assert_same_rows(
            project.rows("SELECT name, row_count FROM system.partitions WHERE row_count > 0"),
            expected.clone(),
            "the partitions",
        );
        assert_same_rows(
            project.rows(&format!("SELECT {column}::date, count(DISTINCT id) FROM events GROUP BY 1")),
            expected,
            "the days",
        );
    }
}

fn behind(proxy: &Proxy, database: &Database, settings: &str) -> Project {
    Project::new(&format!("[sources.db]\nurl = '{}'\n{settings}\n{}", database.url_at(proxy.port), windowed_sales("")))
}

#[test]
fn cut_stream() {
    let (database, proxy) = (sales_database(), Proxy::start());
    let project = behind(&proxy, &database, "retries = 1\ntimeout = '2 seconds'");
    project.refresh();
    let before = project.rows(ALL_SALES);
    database.run("UPDATE sales SET amount = 0");
    for (fault, kind) in
        [(Fault::CutAfter(100_000), ErrorKind::Unavailable), (Fault::StallAfter(100_000), ErrorKind::Stalled)]
    {
        proxy.set(fault);
        assert_eq!(project.model().refresh(&load(Load::Full)).unwrap_err().kind(), kind);
        assert_same_rows(project.rows(ALL_SALES), before.clone(), "the old version");
    }
    assert_eq!(project.rows("SELECT status FROM system.history"), ["succeeded", "failed", "failed"]);
    proxy.set(Fault::CutOnceAfter(100_000));
    assert_mentions(&project.model().refresh(&load(Load::Full)).unwrap().warnings[0], &["trying again"]);
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn an_interrupted_first_load_keeps_what_still_proves_equal() {
    let (database, proxy) = (sales_database(), Proxy::start());
    let project = behind(&proxy, &database, "retries = 0\nmax_parallel_reads = 1");
    project.edit_model("1 year", "14 months");
    proxy.set(Fault::CutAfter(200_000));
    assert_eq!(project.refresh_error().kind(), ErrorKind::Unavailable);
    assert_mentions(project.query_error(ALL_SALES), &["tidemill refresh"]);
    proxy.set(Fault::None);
    database.run("UPDATE sales SET note = 'edited without a stamp' WHERE id = 5");
    let report = project.refresh();
    assert!(report.rows_read < 3000 && report.reason.contains("kept from an interrupted load"), "{report:?}");
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn crash() {
    let database = sales_database();
    let project = Project::on(&database, &windowed_sales(DETECT));
    let refresh = || {
        project
            .command("refresh model.toml --as-of 2025-03-20")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    let (started, total) = (std::time::Instant::now(), "SELECT count(*), sum(amount) FROM sales");
    assert!(refresh().wait().unwrap().success());
    let whole = started.elapsed();
    std::fs::remove_dir_all(project.path(".tidemill")).unwrap();
    for round in 0..24 {
        // Money only moves, so every version has the same total.
        database.run(&format!(
            "UPDATE sales SET amount = amount + sign(id - 100), updated_at = clock_timestamp() WHERE id IN ({}, {})",
            round + 1,
            4450 - round
        ));
        let mut process = refresh();
        std::thread::sleep(whole * (round * 7 % 24) / 24 + Duration::from_millis(1));
        process.kill().unwrap();
        process.wait().unwrap();
        if !project.rows("SELECT * FROM system.partitions").is_empty() {
            project.assert_same(&database, total);
        }
    }
    refresh_and_compare(&database, &project);
    assert!(
        project.stored_files("data").iter().all(|file| file.extension().is_some_and(|extension| extension == "seg"))
    );
}

#[test]
fn edited_query() {
    let database = sales_database();
    let query = "query = 'SELECT * FROM sales s WHERE id < 4000 AND s.day >= :RangeStart AND s.day < :RangeEnd'";
    let project = Project::on(&database, &windowed_sales(DETECT).replace("from = 'sales'", query));
    database.run("UPDATE sales SET day = NULL WHERE id = 1");
    project.refresh();
    assert_eq!(project.rows("SELECT count(*), count(day) FROM sales"), ["3999|3998"]);
    project.edit_model("4000", "9000");
    let report = project.refresh();
    assert_eq!(report.action, "full");
    assert_mentions(report.reason, &["`query` changed"]);
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn drift() {
    let (database, project) = detecting();
    let before = project.rows(ALL_SALES);
    database.run("ALTER TABLE sales ADD extra int");
    assert_mentions(&project.model().refresh(&RefreshOptions::default()).unwrap().warnings[0], &["`extra`", "ignored"]);
    database.run("ALTER TABLE sales ALTER amount TYPE float8");
    assert_mentions(project.refresh_error(), &["`amount`", "decimal(12,2)", "double precision"]);
    database.run("ALTER TABLE sales DROP note");
    assert_mentions(project.refresh_error(), &["no longer has the column `note`"]);
    assert_same_rows(project.rows(ALL_SALES), before, "the old version");
    project.refresh_with(&load(Load::Full));
    project.assert_same(&database, ALL_SALES);
}

#[test]
#[cfg(target_os = "linux")]
fn larger_than_memory() {
    const LIMIT_KB: u64 = 400 << 10;
    let database = Database::new();
    // 4 GB of text, which costs the server little to make and tidemill little to store.
    database.run("CREATE VIEW wide AS SELECT n AS id, DATE '2024-01-01' + n % 400 AS day, repeat(chr(65 + n % 20), 100000) AS body FROM generate_series(1, 42000) n");
    let project = Project::on(
        &database,
        "max_parallel_reads = 2\n[tables.wide]\nsource = 'db'\nfrom = 'wide'\n[tables.wide.incremental]\ncolumn = 'day'\narchive = '1 year'\nrefresh = '5 days'",
    );
    let mut process = project.command("refresh model.toml --as-of 2025-03-20").stdout(Stdio::null()).spawn().unwrap();
    let mut peak_kb = 0;
    while process.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap_or_default();
        peak_kb = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok())
            .unwrap_or(peak_kb);
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(process.wait().unwrap().success());
    assert!((1..LIMIT_KB).contains(&peak_kb), "{peak_kb} kB");
    assert_eq!(project.rows("SELECT count(*), sum(octet_length(body)) FROM wide"), ["42000|4200000000"]);
}
