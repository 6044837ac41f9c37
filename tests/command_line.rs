use std::io::Write;
use std::process::{Command, Stdio};

use crate::support::*;

#[track_caller]
fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

fn loaded() -> Project {
    let project = Project::new("[sources.files]\nurl = '.'\n[tables.t]\nsource = 'files'\nfrom = 't.csv'");
    project.write("t.csv", "day,Name,amount\n2025-03-01,\"a, \"\"b\"\"\",1.50\n2025-03-02,,\n");
    let report = stdout(&mut project.command("refresh model.toml --format csv"));
    assert!(
        report.starts_with("table_name,action,reason,rows_read,partitions_changed,seconds\nt,full,first load,2,1,"),
        "{report}"
    );
    project
}

#[test]
fn the_demo_runs_and_leaves_a_model_to_go_on_with() {
    let project = Project::new("");
    assert_mentions(stdout(&mut project.command("demo shop")), &["first load", "patched by key", "North"]);
    assert!(!stdout(&mut project.command("verify shop/shop.toml")).contains("differs"));
    assert_mentions(failure(&mut project.command("demo shop")), &["exists already"]);
}

#[test]
fn results_come_in_three_formats() {
    let project = loaded();
    let query =
        |format: &str, sql: &str| stdout(project.command(&format!("query model.toml --format {format}")).arg(sql));
    assert_eq!(
        query("csv", "SELECT *, '' AS empty FROM t"),
        "day,Name,amount,empty\n2025-03-01,\"a, \"\"b\"\"\",1.50,\"\"\n2025-03-02,,,\"\"\n"
    );
    let json: serde_json::Value =
        serde_json::from_str(&query("json", "SELECT *, 'NaN'::double AS odd FROM t")).unwrap();
    let expected = serde_json::json!([
        {"day": "2025-03-01", "Name": "a, \"b\"", "amount": 1.5, "odd": "NaN"},
        {"day": "2025-03-02", "Name": null, "amount": null, "odd": "NaN"},
    ]);
    assert_eq!(json, expected);
    assert_eq!(
        (query("json", "SELECT day FROM t WHERE false"), query("csv", "SELECT day FROM t WHERE false")),
        ("[]\n".to_owned(), "day\n".to_owned())
    );
    assert_eq!(
        query("table", "SELECT amount, chr(27) AS e FROM t"),
        " amount | e\n--------+--------\n   1.50 | \\u{1b}\n   NULL | \\u{1b}\n"
    );
}

#[test]
fn partitions_history_rollback_and_bench() {
    let project = loaded();
    let partitions = stdout(&mut project.command("partitions model.toml --format csv"));
    assert!(
        partitions
            .starts_with("table_name,name,mode,range_start,range_end,row_count,bytes,refreshed_at\nt,all,import,,,2,"),
        "{partitions}"
    );
    assert_mentions(failure(&mut project.command("rollback model.toml")), &["no version before 1"]);
    project.write("t.csv", "day,Name,amount\n");
    assert_mentions(failure(&mut project.command("verify model.toml")), &["--repair"]);
    stdout(&mut project.command("refresh model.toml"));
    assert_eq!(stdout(&mut project.command("rollback model.toml --format csv")), "version,restored_version\n3,1\n");
    assert_mentions(
        stdout(&mut project.command("history model.toml --format csv")),
        &["1,refresh,succeeded", "2,rollback,failed", "4,rollback,succeeded"],
    );
    project.write("queries.sql", "-- all\nSELECT * FROM t\n\n-- one\nSELECT count(*)\n-- of everything\nFROM t");
    let bench = stdout(&mut project.command("bench model.toml queries.sql --no-cache --clients 2 --format csv"));
    let ends = |line: &str| (line.split(',').next().unwrap().to_owned(), line.rsplit(',').next().unwrap().to_owned());
    assert!(bench.starts_with("name,median_ms,p95_ms,row_count\n"));
    assert_eq!(
        bench.lines().skip(1).map(ends).collect::<Vec<_>>(),
        [("all".into(), "2".into()), ("one".into(), "1".into())]
    );
}

#[test]
fn statements_can_come_from_standard_input() {
    let project = loaded();
    let mut process =
        project.command("query model.toml --format csv").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    process.stdin.take().unwrap().write_all(b"SELECT ';' AS a;\nSELECT count(*) AS n\nFROM t").unwrap();
    assert_eq!(process.wait_with_output().unwrap().stdout, b"a\n;\nn\n2\n");
}

#[test]
fn mistakes_fail_with_their_cause() {
    let project = loaded();
    for (arguments, expected) in [
        ("refresh missing.toml", "missing.toml"),
        ("refresh model.toml --table u", "no table `u`"),
        ("refresh model.toml --as-of 2999-01-01", "future"),
        ("refresh model.toml --range 2025-03-01..2025-03-01", "after FROM"),
        ("refresh model.toml --store t.csv", "t.csv"),
        ("query model.toml TABLE --store empty", "syntax error"),
    ] {
        assert_mentions(failure(&mut project.command(arguments)), &[expected]);
    }
    assert_mentions(
        failure(project.command("query model.toml --store empty").arg("SELECT * FROM t")),
        &["run `tidemill refresh` first"],
    );
    assert!(!project.path("empty").exists());
}

#[test]
fn ctrl_c_leaves_the_old_version() {
    let (database, proxy) = (sales_database(), Proxy::start());
    let project = Project::new(&format!(
        "[sources.db]\nurl = '{}'\n[tables.sales]\nsource = 'db'\nfrom = 'sales'",
        database.url_at(proxy.port)
    ));
    project.refresh();
    database.run("UPDATE sales SET amount = 0");
    proxy.set(Fault::StallAfter(50_000));
    let mut process = project.command("refresh model.toml").stderr(Stdio::null()).spawn().unwrap();
    proxy.wait_for_bytes(50_000);
    stdout(Command::new("sh").args(["-c", &format!("kill -INT {}", process.id())]));
    assert_eq!(process.wait().unwrap().code(), Some(130));
    assert_eq!(project.rows("SELECT min(amount) FROM sales"), ["0.25"]);
    assert_eq!(project.rows("SELECT status FROM system.history"), ["succeeded", "cancelled"]);
}
