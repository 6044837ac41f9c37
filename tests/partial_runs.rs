//! Choosing what a refresh processes, and how much of it runs at once.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tidemill::{Event, Load, RefreshOptions};

use crate::derived::shop;
use crate::support::*;

fn default() -> RefreshOptions {
    RefreshOptions::default()
}

const GRAPH: &str = "[tables.joined]\nsql = 'SELECT id, region FROM sales JOIN stores USING (store)'\ntags = ['mart']
    [tables.counted]\nsql = 'SELECT count(*) AS n FROM joined'
    [checks.agree]\nsql = 'SELECT * FROM counted WHERE n <> (SELECT count(*) FROM sales JOIN stores USING (store))'
    [configurations.alone]\ntags = ['mart']\nno_deps = true";

#[test]
fn a_choice_brings_its_dependencies_unless_they_are_left_out() {
    let project = shop(GRAPH);
    let full =
        |options: RefreshOptions| project.actions(&RefreshOptions { load: Load::Full, ..options }).replace(":full", "");
    assert_eq!(full(RefreshOptions { tables: names("sales"), ..default() }), "sales");
    assert_eq!(full(RefreshOptions { tags: names("mart"), ..default() }), "sales stores joined counted");
    assert_eq!(full(RefreshOptions { tables: names("sales"), ..default() }), "sales joined counted");
    assert_eq!(full(RefreshOptions { sources: names("files"), no_deps: true, ..default() }), "sales stores");
    assert_eq!(full(RefreshOptions { configuration: Some("alone".to_owned()), ..default() }), "joined");
    assert_mentions(project.run("refresh model.toml --configuration alon").unwrap_err(), &["did you mean `alone`?"]);
}

#[test]
fn loading_and_transforming_can_each_run_alone() {
    let project = shop(GRAPH);
    assert_eq!(project.actions(&RefreshOptions { load_only: true, ..default() }), "sales:full stores:full");
    assert_mentions(project.query_error("FROM counted"), &["has not been loaded yet"]);
    std::fs::remove_file(project.path("sales.csv")).unwrap();
    for options in [
        RefreshOptions { transform_only: true, ..default() },
        RefreshOptions { skip_loaded: true, load: Load::Full, ..default() },
    ] {
        assert_eq!(project.actions(&options), "sales:skipped stores:skipped joined:full counted:full");
    }
    project.write("sales.csv", "id,store,Revenue,cost\n1,1,10,4\n");
    project.refresh_with(&RefreshOptions { load_only: true, ..default() });
    assert_eq!(project.rows("FROM counted"), ["2"]);
    project.refresh_with(&RefreshOptions { transform_only: true, ..default() });
    assert_eq!(project.rows("FROM counted"), ["1"]);
}

#[test]
fn a_partial_run_publishes_no_edit_that_it_has_not_tried() {
    let project = shop("");
    project.refresh();
    project.edit_model("stores.csv", "nothing.csv");
    project.edit_model("#sales", "filter = 'id > 1'");
    let report = project.model().refresh(&RefreshOptions { tables: names("sales"), ..default() }).unwrap();
    assert_mentions(report.warnings.concat(), &["table `stores`", "stay unpublished"]);
    assert_eq!(project.actions(&RefreshOptions { published: true, ..default() }), "sales:skipped stores:skipped");
    assert_eq!(project.rows("SELECT count(*) FROM sales"), ["2"]);
    assert_eq!(Vec::from_iter(project.model().diff().unwrap().into_iter().map(|change| change.name)), ["stores"]);
}

#[test]
fn one_company_is_refreshed_and_the_others_miss_nothing() {
    let window = "[tables.sales.incremental]\ncolumn = 'day'\narchive = '1 year'\nrefresh = '5 days'";
    let policies = [
        "",
        "key = []",
        "watermark = 'updated_at'",
        window,
        &format!("key = []\n{window}"),
        &format!("{window}\n{DETECT}"),
    ]
    .map(str::to_owned);
    for policy in policies {
        let database = sales_database();
        let project = Project::on(
            &database,
            &format!("[tables.sales]\nsource = 'db'\nfrom = 'sales'\ncompany_column = 'note'\n{policy}"),
        );
        project.refresh();
        database.run(
            "CREATE TABLE before AS TABLE sales;
             UPDATE sales SET amount = -1, updated_at = '2025-03-20 10:00' WHERE day = '2025-03-19';
             INSERT INTO sales VALUES (5000, '2025-03-20', 1, 'note 2', '2025-03-20 10:30'), (5001, '2025-03-20', 1, 'note 1', '2025-03-20 11:00')",
        );
        if !policy.starts_with("watermark") {
            database.run("DELETE FROM sales WHERE day = '2025-03-18'");
        }
        assert_eq!(
            project.actions(&RefreshOptions { companies: vec!["note 1".to_owned()], ..default() }),
            "sales:company"
        );
        let expected =
            "SELECT * FROM sales WHERE note = 'note 1' UNION ALL SELECT * FROM before WHERE note <> 'note 1'";
        assert_same_rows(project.rows(ALL_SALES), database.rows(expected), &policy);
        project.refresh();
        assert_same_rows(project.rows(ALL_SALES), database.rows(ALL_SALES), &policy);
    }
}

#[test]
fn a_row_that_changes_company_is_neither_lost_nor_doubled() {
    let database = sales_database();
    let project = Project::on(
        &database,
        &windowed_sales(DETECT).replace("from = 'sales'", "from = 'sales'\ncompany_column = 'note'"),
    );
    project.refresh();
    database.run("UPDATE sales SET note = CASE note WHEN 'note 1' THEN 'note 2' ELSE 'note 1' END, updated_at = '2025-03-20 10:00' WHERE day > '2025-03-17'");
    project.refresh_with(&RefreshOptions { companies: vec!["note 1".to_owned()], ..default() });
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn an_offline_source_is_skipped_only_when_asked_and_never_at_first() {
    let (database, proxy) = (sales_database(), Proxy::start());
    let project = shop(&format!(
        "[sources.db]\nurl = '{}'\nretries = 0\n[tables.orders]\nsource = 'db'\nfrom = 'sales'",
        database.url_at(proxy.port)
    ));
    let skipping = RefreshOptions { skip_offline_sources: true, ..default() };
    proxy.set(Fault::CutAfter(0));
    assert_mentions(project.model().refresh(&skipping).unwrap_err(), &["source `db` cannot be skipped"]);
    proxy.set(Fault::None);
    project.refresh();
    proxy.set(Fault::CutAfter(0));
    project.write("sales.csv", "id,store,Revenue,cost\n1,1,10,4\n");
    assert_mentions(project.refresh_error(), &["source `db`"]);
    assert_eq!(project.actions(&skipping), "sales:full stores:skipped orders:offline");
    assert_eq!(project.rows("SELECT (SELECT count(*) FROM orders), (SELECT count(*) FROM sales)"), ["4450|1"]);
    assert_mentions(
        project.rows("SELECT warnings FROM system.history ORDER BY run_id DESC LIMIT 1").concat(),
        &["source `db` is offline"],
    );
}

#[test]
fn reads_fill_the_limits_and_never_pass_them() {
    let databases = [Database::new(), Database::new()];
    let mut model = "max_parallel_reads = 3\n".to_owned();
    for (at, (database, limit)) in databases.iter().zip([4, 2]).enumerate() {
        model += &format!("[sources.s{at}]\nurl = '{}'\nmax_parallel_reads = {limit}\n", database.url());
        model.extend((0..6).map(|table| {
            format!("[tables.t{at}{table}]\nsource = 's{at}'\nquery = 'SELECT 1 AS one FROM pg_sleep(0.3)'\n")
        }));
    }
    let project = Project::new(&model);
    let busy = |database: &Database| format!("count(*) FILTER (WHERE datname = '{}')", database.name);
    let sql = format!(
        "SELECT {}, {} FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
        busy(&databases[0]),
        busy(&databases[1])
    );
    let seen = std::thread::scope(|scope| {
        let refresh = scope.spawn(|| project.refresh());
        std::iter::from_fn(|| (!refresh.is_finished()).then(|| databases[0].rows(&sql).concat()))
            .collect::<std::collections::BTreeSet<_>>()
    });
    assert!(
        seen.contains("2|1")
            && seen.iter().all(|counts| ["0|0", "1|0", "2|0", "0|1", "1|1", "2|1"].contains(&counts.as_str())),
        "{seen:?}"
    );
}

#[test]
fn derived_tables_fill_the_write_limit_and_never_pass_it() {
    let project = shop(
        &(0..9).map(|at| format!("[tables.d{at}]\nsql = 'SELECT id + {at} AS id FROM sales'\n")).collect::<String>(),
    );
    let (running, most, together) = (AtomicUsize::new(0), Arc::new(Mutex::new(0)), std::sync::Barrier::new(3));
    let noted = Arc::clone(&most);
    let progress = Arc::new(move |event: Event<'_>| match event {
        Event::Started(name) if name.starts_with('d') => {
            let count = running.fetch_add(1, SeqCst) + 1;
            noted.lock().map(|mut most| *most = count.max(*most)).unwrap();
            together.wait();
        }
        Event::Finished(name) if name.starts_with('d') => _ = running.fetch_sub(1, SeqCst),
        _ => {}
    });
    project.refresh_with(&RefreshOptions { max_parallel_writes: Some(3), progress: Some(progress), ..default() });
    assert_eq!(*most.lock().unwrap(), 3);
}

#[test]
fn a_partial_run_cannot_break_what_it_leaves_out() {
    let project = shop(
        "[views.v]\nsql = 'SELECT cost FROM sales'\n[tables.total]\nsql = 'SELECT sum(cost) AS cost FROM v'\n#more",
    );
    project.refresh();
    let only =
        |table: &str| project.model().refresh(&RefreshOptions { tables: names(table), no_deps: true, ..default() });
    for (from, to, table, expected) in [
        ("SELECT cost FROM", "SELECT cost AS price FROM", "stores", "table `total`: this run leaves it out"),
        ("#more", "[checks.bad]\nsql = 'SELECT nothing FROM total'", "sales", "check `bad`: this run leaves it out"),
        ("#model", "time_zone = 'Asia/Tokyo'", "stores", "refresh the whole model"),
    ] {
        project.edit_model(from, to);
        assert_mentions(only(table).unwrap_err(), &[expected]);
        project.edit_model(to, from);
    }
    project.edit_model("SELECT cost FROM", "SELECT 2 * cost AS cost FROM");
    assert_mentions(only("stores").unwrap().warnings.concat(), &["table `total` is left out"]);
}
