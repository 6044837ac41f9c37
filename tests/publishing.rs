//! The working copy and the published definition, drafts, checkouts, backups and the history.

use std::sync::Arc;

use tidemill::{Edition, ErrorKind, Event, QueryOptions, RefreshOptions, RunStatus, Switch};

use crate::derived::shop;
use crate::support::*;

fn default() -> RefreshOptions {
    RefreshOptions::default()
}

fn count(project: &Project, edition: Edition) -> String {
    rows_of(&project.model().at(edition), "SELECT count(*) FROM sales", QueryOptions::default()).unwrap().concat()
}

fn statuses(project: &Project) -> String {
    project.rows("SELECT kind || ':' || status FROM system.history").join(" ")
}

#[test]
fn a_draft_keeps_the_published_model_and_a_broken_edit_breaks_nothing() {
    let (project, draft) = (shop(""), RefreshOptions { no_publish: true, ..default() });
    assert_eq!(project.model().refresh(&draft).unwrap().version, Some(1));
    project.edit_model("#sales", "filter = 'id > 1'");
    assert_mentions(
        project.run("diff model.toml --format csv").unwrap(),
        &["table,sales,changed,filter,,id > 1,reloads all of it"],
    );
    assert_eq!(project.model().refresh(&draft).unwrap().version, None);
    assert_eq!([count(&project, Edition::Published), count(&project, Edition::Draft)], ["3", "2"]);

    project.write("sales.csv", "id,store,Revenue,cost\n1,1,10,4\n");
    project.add_to_model("[[[ not TOML");
    assert_mentions(project.run("refresh model.toml").unwrap_err(), &["line"]);
    project.run("refresh model.toml --published").unwrap();
    let query = |more: &[&str]| {
        project.run_with(
            &[&["query", "model.toml", "SELECT count(*) AS n FROM sales", "--format", "csv"], more].concat(),
            "",
        )
    };
    assert_eq!(
        [query(&[]), query(&["--draft"]), query(&["--version", "1"])].map(Result::unwrap),
        ["n\n1\n", "n\n2\n", "n\n3\n"]
    );
    assert_mentions(query(&["--version", "9"]).unwrap_err(), &["no version 9", "keeps 1, 2"]);

    project.edit_model("[[[ not TOML", "");
    project.refresh();
    assert_eq!([count(&project, Edition::Published), count(&project, Edition::Draft)], ["0", "0"]);
    assert!(project.model().diff().unwrap().is_empty() && project.stored_files("drafts").is_empty());
}

#[test]
fn a_refresh_of_a_replaced_or_checked_out_definition_is_discarded() {
    let project = shop("");
    project.refresh();
    let earlier = project.model();
    project.edit_model("#sales", "filter = 'id > 1'");
    project.refresh();
    assert_eq!(earlier.refresh(&default()).unwrap_err().kind(), ErrorKind::Discarded);

    project.write("sales.csv", "id,store,Revenue,cost\n5,1,10,4\n");
    let progress = Arc::new(move |event: Event<'_>| {
        if event == Event::Started("sales") {
            earlier.set(Switch::CheckOut, Some("ann")).unwrap();
        }
    });
    assert_mentions(
        project.model().refresh(&RefreshOptions { progress: Some(progress), ..default() }).unwrap_err(),
        &["ann has the model checked out"],
    );
    assert_mentions(project.run("checkin model.toml").unwrap_err(), &["ann has", "--force"]);
    project.refresh_with(&RefreshOptions { no_publish: true, ..default() });
    assert_eq!(count(&project, Edition::Published), "2");
    project.run("checkin model.toml --force").unwrap();
    project.refresh();
    assert_eq!(
        statuses(&project),
        "refresh:succeeded refresh:succeeded refresh:discarded refresh:discarded draft:succeeded refresh:succeeded"
    );
}

#[test]
fn a_change_to_a_schedule_alone_reads_no_source() {
    let project = shop("[schedules.nightly]\ncron = '0 2 * * *'");
    project.refresh();
    std::fs::remove_file(project.path("sales.csv")).unwrap();
    project.edit_model("0 2 *", "0 3 *");
    let report = project.model().refresh(&default()).unwrap();
    assert_eq!((report.version, report.tables.len(), report.run.kind.as_str()), (Some(2), 0, "publish"));
    assert!(project.model().diff().unwrap().is_empty());
}

#[test]
fn a_backup_taken_during_refreshes_restores_one_whole_version() {
    let database = sales_database();
    let project = Project::on(
        &database,
        &(windowed_sales(DETECT) + "[tables.total]\nsql = 'SELECT sum(amount) AS amount FROM sales'"),
    );
    project.refresh();
    std::thread::scope(|scope| {
        let backups = scope.spawn(|| (0..5).for_each(|_| drop(project.run("backup model.toml saved").unwrap())));
        for minute in (0..).take_while(|_| !backups.is_finished()) {
            database.run(&format!("UPDATE sales SET amount = amount + 1, updated_at = TIMESTAMP '2025-03-20 01:00' + INTERVAL '{minute} s' WHERE id % 100 = 0"));
            project.refresh();
        }
    });
    std::fs::remove_dir_all(project.path(".tidemill")).unwrap();
    project.run("restore model.toml saved").unwrap();
    assert_eq!(project.rows("SELECT count(*), sum(amount) = (SELECT amount FROM total) FROM sales"), ["4450|true"]);
    project.refresh();
    project.assert_same(&database, ALL_SALES);

    project.run("restore shop saved").unwrap();
    assert_eq!(project.model().state().unwrap().paused.unwrap().what, "restore");
    project.path("saved/shop/data").read_dir().unwrap().for_each(|file| flip_byte(&file.unwrap().path(), 0.0));
    assert_mentions(project.run("restore shop saved").unwrap_err(), &["is damaged"]);
}

#[test]
fn the_history_shows_runs_while_they_wait_and_run_and_after_a_crash() {
    let (database, proxy) = (sales_database(), Proxy::start());
    let table = "[tables.sales]\nsource = 'db'\nfrom = 'sales'\ncalculated = { twice = 'amount * 2' }";
    let project = Project::new(&format!("[sources.db]\nurl = '{}'\n{table}", database.url_at(proxy.port)));
    proxy.set(Fault::StallAfter(100_000));
    let mut first = project.command("refresh model.toml").env("USER", "ann").spawn().unwrap();
    let runs = || project.model().history(9).unwrap();
    eventually("its step shows", || {
        runs().first().is_some_and(|run| run.steps.iter().any(|step| step.status == RunStatus::Running))
    });
    let mut second =
        project.command("refresh model.toml").env("USER", "bob").stdout(std::process::Stdio::null()).spawn().unwrap();
    eventually("the second is queued", || statuses(&project) == "refresh:running refresh:queued");
    first.kill().and_then(|()| first.wait()).unwrap();
    proxy.set(Fault::None);
    assert!(second.wait().unwrap().success());
    assert_eq!(project.rows("SELECT run_by, status FROM system.all_history"), ["ann|failed", "bob|succeeded"]);

    let tree = String::from_utf8(
        project.command("history --run 2").env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR").output().unwrap().stdout,
    )
    .unwrap();
    assert_mentions(
        tree,
        &[
            "by bob",
            "└─ sales\n   ├─ source: full, 4,450 rows",
            "rows/s",
            "(first load)",
            "└─ transform",
            "\x1b[38;5;34m",
        ],
    );
}

#[test]
fn the_history_is_bounded() {
    let project = shop("");
    let model = project.model();
    (0..1010).for_each(|_| drop(model.refresh(&default()).unwrap()));
    assert_eq!(project.rows("SELECT count(*), min(run_id), max(run_id) FROM system.history"), ["1000|11|1010"]);
}
