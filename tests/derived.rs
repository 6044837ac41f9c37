//! Derived tables, views, calculated columns, lookups, scripts and checks.

use tidemill::{ErrorKind, Load, RefreshOptions};

use crate::support::*;

const DAILY: &str = "SELECT day, count(*) AS orders, sum(amount) AS amount FROM sales GROUP BY 1";

fn default() -> RefreshOptions {
    RefreshOptions::default()
}

fn derived(name: &str, sql: &str, archive: &str) -> String {
    format!(
        "[tables.{name}]\nsql = \"{sql}\"\n[tables.{name}.incremental]\ncolumn = 'day'\narchive = '{archive}'\nrefresh = '5 days'\n"
    )
}

/// The rows that the last run computed for a table.
fn computed(project: &Project, name: &str) -> String {
    project.rows(&format!("SELECT row_count FROM system.history_steps WHERE name = '{name}' AND step = 'transform' ORDER BY run_id DESC LIMIT 1")).concat()
}

pub fn shop(more: &str) -> Project {
    let tables = "[tables.sales]\nsource = 'files'\nfrom = 'sales.csv'\n#sales\n[tables.stores]\nsource = 'files'\nfrom = 'stores.csv'\n#stores\n";
    let project = Project::new(&format!("#model\n[sources.files]\nurl = '.'\n{tables}{more}\n"));
    project.write("sales.csv", "id,store,Revenue,cost\n1,1,10,4\n2,2,20,5\n3,9,30,6\n");
    project.write("stores.csv", "store,region,parent\n1,north,\n2,south,1\n");
    project
}

#[test]
fn only_what_an_edit_or_new_data_affects_is_processed() {
    let project = shop(
        "[tables.total]\nsql = 'SELECT sum(revenue) AS total FROM by_store'\n[tables.by_store]\nsql = 'SELECT store, sum(revenue) AS revenue FROM Big GROUP BY 1;'
         [tables.regions]\nsql = 'SELECT DISTINCT region FROM stores'\n[views.Big]\nsql = 'SELECT * FROM sales WHERE revenue > 10'",
    );
    assert_eq!(project.actions(&default()), "sales:full stores:full total:full by_store:full regions:full");
    assert_eq!(project.rows("SELECT * FROM total"), ["50"]);
    project.assert_idle();

    project.edit_model("revenue > 10", "revenue > 20");
    assert_eq!(project.actions(&default()), "sales:skipped stores:skipped total:full by_store:full regions:skipped");
    assert_eq!(project.rows("SELECT * FROM total"), ["30"]);
    // Neither a column that it does not read, nor an input that came out the same, reaches a table.
    project.write("sales.csv", "id,store,Revenue,cost\n1,1,10,0\n2,2,20,0\n3,9,30,0\n");
    assert_eq!(project.actions(&default()), "sales:full stores:skipped total:skipped by_store:skipped regions:skipped");
    project.write("sales.csv", "id,store,Revenue,cost\n1,1,11,0\n2,2,20,0\n3,9,30,0\n");
    assert_eq!(project.actions(&default()), "sales:full stores:skipped total:skipped by_store:full regions:skipped");

    let deps = project.run("deps model.toml --format csv").unwrap();
    assert_mentions(deps, &["sales,table,files,Big\n", "Big,view,sales,by_store\n", "total,derived,by_store,\"\"\n"]);
    assert_mentions(
        project.run("deps model.toml --mermaid").unwrap(),
        &["flowchart LR", "n1[\"sales\"]\n    n0 --> n1"],
    );
    assert_mentions(
        project.run_with(&["query", "model.toml", "FROM big", "--format", "csv"], "").unwrap(),
        &["id,store,Revenue,cost\n3,"],
    );
}

#[test]
fn an_edit_to_one_leaf_of_200_processes_that_leaf_alone() {
    let table = |at: usize| {
        format!(
            "[tables.t{at}]\nsql = 'SELECT id, cost + {at} AS cost FROM {}'\n",
            if at < 2 { "sales".to_owned() } else { format!("t{}", at / 2) }
        )
    };
    let project = shop(&(1..199).map(table).collect::<String>());
    project.refresh();
    project.edit_model("cost + 150 AS", "cost - 150 AS");
    let actions = project.actions(&default());
    assert_eq!(Vec::from_iter(actions.split(' ').filter(|action| !action.ends_with(":skipped"))), ["t150:full"]);
    assert_eq!(project.rows("SELECT cost FROM t150 WHERE id = 1"), ["0"]);
}

#[test]
fn a_windowed_table_recomputes_only_the_periods_whose_inputs_changed() {
    let monthly = "SELECT date_trunc('month', day)::date AS day, sum(amount) AS amount FROM sales GROUP BY 1";
    let running = "SELECT day, sum(amount) OVER (ORDER BY day) AS amount FROM daily";
    let tables = [
        windowed_sales(DETECT),
        derived("daily", DAILY, "1 year"),
        derived("monthly", monthly, "1 year"),
        derived("running", running, "1 year"),
    ];
    let database = sales_database();
    let project = Project::on(&database, &tables.concat());
    let assert_right = || {
        assert_same_rows(project.rows("FROM daily"), database.rows(DAILY), "daily");
        assert_same_rows(project.rows("FROM monthly"), database.rows(monthly), "monthly");
        assert_same_rows(
            project.rows("FROM running"),
            database.rows(&format!("WITH daily AS ({DAILY}) {running}")),
            "running",
        );
    };
    project.refresh();
    assert_right();
    project.assert_idle();

    database.run("UPDATE sales SET amount = 1000, updated_at = '2025-03-20 11:00' WHERE day = '2025-03-18'");
    project.refresh();
    assert_eq!((computed(&project, "daily"), computed(&project, "monthly")), ("1".to_owned(), "1".to_owned()));
    assert_right();
    database.run("UPDATE sales SET amount = 7, updated_at = '2025-03-20 11:30' WHERE day = '2025-02-03'; INSERT INTO sales VALUES (9000, NULL, 1), (9001, '2025-04-02', 2)");
    project.refresh();
    assert_eq!(computed(&project, "daily"), "30");
    assert_right();
    project.set_day("2025-04-20");
    project.refresh();
    assert_right();
    project.assert_idle();
}

#[test]
fn a_summary_outlives_the_rows_that_it_was_computed_from() {
    let database = sales_database();
    let project = Project::on(
        &database,
        &(windowed_sales(DETECT).replace("'1 year'", "'3 months'") + &derived("daily", DAILY, "2 years")),
    );
    project.set_day("2024-04-10");
    database.run("CREATE TABLE later AS SELECT * FROM sales WHERE day > '2024-04-10'; DELETE FROM sales WHERE day > '2024-04-10'");
    project.refresh();
    for month in ["2024-05-10", "2024-06-10", "2024-07-10"] {
        project.set_day(month);
        database.run(&format!("INSERT INTO sales SELECT * FROM later WHERE day <= '{month}' ON CONFLICT DO NOTHING"));
        project.refresh();
    }
    assert_eq!(project.rows("SELECT min(day) FROM sales"), ["2024-04-01"]);
    assert_same_rows(project.rows("FROM daily"), database.rows(DAILY), "after its input has moved on");
    project.refresh_with(&load(Load::Full));
    assert_same_rows(project.rows("FROM daily"), database.rows(DAILY), "after a full load");

    project.edit_model("AS amount FROM", "AS amount, max(id) AS last FROM");
    assert_mentions(project.model().refresh(&default()).unwrap().warnings.concat(), &["before 2024-04-01 are kept"]);
    assert_same_rows(
        project.rows("SELECT day, orders, amount FROM daily"),
        database.rows(DAILY),
        "with an added column",
    );
    assert_eq!(project.rows("SELECT min(day) FROM daily WHERE last IS NOT NULL"), ["2024-04-01"]);
}

#[test]
fn calculated_columns_and_lookups_read_nothing_from_the_source() {
    let project = shop("[tables.margins]\nsql = 'SELECT region, sum(margin) AS margin FROM sales GROUP BY 1'");
    project.edit_model("#sales", "calculated = { Share = 'margin * 100 / revenue', margin = 'revenue - cost' }\nlookups.region = { table = 'stores', on = ['store'] }");
    project.edit_model(
        "#stores",
        "lookups.above = { table = 'stores', column = 'region', on = ['parent'], to = ['store'] }",
    );
    project.refresh();
    assert_eq!(
        project.rows("SELECT id, margin, \"Share\", region FROM sales ORDER BY id"),
        ["1|6|60|north", "2|15|75|south", "3|24|80|NULL"]
    );
    assert_eq!(project.rows("SELECT above FROM stores ORDER BY store"), ["NULL", "north"]);
    assert!(
        !project.rows("EXPLAIN SELECT sum(margin) FROM sales").concat().contains("stores"),
        "an unused lookup costs a join"
    );

    project.edit_model("revenue - cost", "revenue - 2 * cost");
    assert_eq!(project.actions(&default()), "sales:transform stores:skipped margins:full");
    assert_eq!(project.rows("SELECT margin FROM margins WHERE region = 'south'"), ["10"]);

    project.write("sales.csv", "id,store,Revenue,cost\n1,1,0,4\n");
    assert_mentions(project.refresh_error(), &["table `sales`", "column `Share`", "division by zero"]);
    project.write("sales.csv", "id,store,Revenue,cost\n1,1,5,4\n");
    project.write("stores.csv", "store,region,parent\n1,north,\n1,south,\n");
    assert_mentions(project.refresh_error(), &["lookup `region`", "several rows with (store = 1)"]);
    assert_eq!(project.rows("SELECT count(*) FROM sales"), ["3"]);
}

#[test]
fn a_changed_window_length_reads_only_what_is_not_stored() {
    let database = sales_database();
    let project = Project::on(&database, &windowed_sales(DETECT).replace("'1 year'", "'6 months'"));
    project.refresh();
    for (from, to, rows) in [
        ("'5 days'", "'100 days'", 0),
        ("'100 days'", "'2 months'", 0),
        ("'6 months'", "'7 months'", 310),
        ("'7 months'", "'6 months'", 0),
    ] {
        project.edit_model(from, to);
        assert_eq!(project.refresh().rows_read, rows, "{to}");
    }
    assert_same_rows(project.rows(ALL_SALES), database.rows("SELECT * FROM sales WHERE day >= '2024-09-01'"), "sales");
}

#[test]
fn adding_a_column_keeps_the_rows_that_the_source_has_purged() {
    let window = "[tables.sales.incremental]\ncolumn = 'day'\narchive = '1 year'\nrefresh = '5 days'";
    let query = "query = 'SELECT id, day, amount FROM sales WHERE day >= :RangeStart AND day < :RangeEnd'";
    let listed = "from = 'sales'\ncolumns = ['id', 'day', 'amount']";
    for table in [
        format!("{listed}\n{window}"),
        format!("{listed}\nkey = []\n{window}"),
        format!("{listed}\nwatermark = 'id'"),
        format!("{query}\n{window}"),
    ] {
        let database = sales_database();
        let project = Project::on(&database, &format!("[tables.sales]\nsource = 'db'\n{table}"));
        project.refresh();
        database.run("INSERT INTO sales VALUES (5000, '2025-03-20', 1, 'new'); CREATE TABLE whole AS TABLE sales; DELETE FROM sales WHERE day < '2024-07-01'");
        let (from, to) = if table.starts_with("query") {
            ("id, day", "id, note, day")
        } else {
            ("'id', 'day'", "'id', 'note', 'day'")
        };
        project.edit_model(from, to);
        assert_mentions(
            project.model().refresh(&default()).unwrap().warnings.concat(),
            &["1820 stored rows", "NULL in note"],
        );
        let expected = database.rows("SELECT id, CASE WHEN day >= '2024-07-01' THEN note END, day, amount FROM whole");
        assert_same_rows(project.rows(ALL_SALES), expected.clone(), &table);
        project.refresh();
        assert_same_rows(project.rows(ALL_SALES), expected, &table);
        project.edit_model(to, from);
        if !table.starts_with("query") {
            project.refresh();
            assert_same_rows(project.rows(ALL_SALES), database.rows("SELECT id, day, amount FROM whole"), &table);
        }
    }
}

#[test]
fn scripts_define_views_and_functions_and_export_once_the_run_has_succeeded() {
    let project = shop(
        r#"[scripts.library]
sql = """CREATE FUNCTION net(gross decimal(10, 2), tax decimal(4, 2)) RETURNS decimal(10, 2) RETURN gross / (1 + tax);
         CREATE FUNCTION twice(bigint) RETURN $1 + $1;
         CREATE VIEW net_sales AS SELECT id, net(twice(revenue), 0.25) AS net, 'a''''b' AS quotes FROM sales"""
[scripts.old]
sql = "COPY (SELECT count(*) AS n FROM sales) TO 'out/old.json'"
[scripts.new]
sql = "COPY (SELECT id, net FROM net_sales ORDER BY id) TO 'out/new.csv'; COPY stores TO 'out/stores.parquet'"
[checks.positive]
sql = "SELECT id, revenue FROM sales WHERE revenue < 0""#,
    );
    project.edit_model("#sales", "before = ['library', 'old']\nafter = ['new']");
    let read = |name: &str| std::fs::read_to_string(project.path(name)).unwrap();
    project.refresh();
    assert_eq!(read("out/new.csv"), "id,net\n1,16.00\n2,32.00\n3,48.00\n");
    assert_eq!(project.rows("SELECT net(5, 1), quotes FROM net_sales LIMIT 1"), ["2.5|a''b"]);

    project.write("sales.csv", "id,store,Revenue,cost\n7,1,-5,4\n");
    let error = project.refresh_error();
    assert_eq!(error.kind(), ErrorKind::CheckFailed);
    assert_mentions(error, &["check `positive`", "(id = 7, Revenue = -5)"]);
    assert_eq!(
        (project.rows("SELECT count(*) FROM sales"), project.path("out").read_dir().unwrap().count()),
        (vec!["3".to_owned()], 2)
    );

    project.write("sales.csv", "id,store,Revenue,cost\n7,1,5,4\n");
    project.refresh();
    assert_eq!(
        (read("out/old.json"), read("out/new.csv")),
        ("[\n{\"n\":3}\n]\n".to_owned(), "id,net\n7,8.00\n".to_owned())
    );
    assert_eq!(project.actions(&RefreshOptions { scripts: names("old"), no_deps: true, ..default() }), "");
    assert_eq!(read("out/old.json"), "[\n{\"n\":1}\n]\n");
}

#[test]
fn broken_sql_and_repeated_keys_publish_nothing() {
    let project = shop("");
    project.refresh();
    for (more, expected) in [
        ("[tables.d]\nsql = 'SELECT 1 AS one, id FROM sales'\nkey = ['one']", "key (one) is not unique"),
        ("[tables.d]\nsql = 'SELECT id, id FROM sales'", "two columns are named `id`"),
        ("[views.v]\nsql = 'SELECT nothing FROM sales'", "view `v`"),
        ("[scripts.s]\nsql = \"COPY (SELECT nothing FROM sales) TO 'x.csv'\"", "script `s`"),
        ("[tables.stores.calculated]\nregion = '1'", "a column of that name already"),
        ("[tables.stores.calculated]\nn = 'count(*)'", "its own row alone"),
    ] {
        project.add_to_model(more);
        assert_mentions(project.refresh_error(), &[expected]);
        project.edit_model(more, "");
    }
    project.assert_idle();
}

#[test]
fn windows_of_one_length_roll_together_and_a_lengthened_input_fills_the_summary() {
    let database = sales_database();
    let tables = windowed_sales(DETECT).replace("'1 year'", "'3 months'")
        + &derived("daily", DAILY, "2 years")
        + &derived("recent", DAILY, "3 months");
    let project = Project::on(&database, &tables);
    for day in ["2025-03-20", "2025-03-31", "2025-04-01"] {
        project.set_day(day);
        project.refresh();
    }
    assert_eq!(
        project.rows("SELECT min(day) FROM recent UNION ALL SELECT min(day) FROM daily ORDER BY 1"),
        ["2024-12-01", "2025-01-01"]
    );
    project.edit_model("'3 months'", "'2 years'");
    project.refresh();
    assert_same_rows(project.rows("FROM daily"), database.rows(DAILY), "after its input has grown");
    project
        .edit_model("'2 years'\nrefresh = '5 days'\n[tables.recent]", "'1 month'\nrefresh = '5 days'\n[tables.recent]");
    project.refresh_with(&RefreshOptions { discard_archive: true, ..default() });
    assert_eq!(project.rows("SELECT min(day) FROM daily"), ["2025-03-01"]);
}

#[test]
fn a_summary_cannot_outlive_rows_while_it_still_depends_on_later_ones() {
    let database = sales_database();
    let moving = "SELECT day, sum(amount) OVER (ORDER BY day ROWS 6 PRECEDING) AS amount FROM sales";
    let monthly = "SELECT date_trunc('month', day)::date AS day, sum(amount) AS amount FROM sales GROUP BY 1";
    let by_way = format!("[tables.moving]\nsql = '{moving}'\n") + &derived("kept", "SELECT * FROM moving", "2 years");
    for more in [derived("kept", moving, "2 years"), derived("kept", monthly, "2 years"), by_way] {
        let project = Project::on(&database, &(windowed_sales("").replace("'1 year'", "'10 days'") + &more));
        assert_mentions(project.refresh_error(), &["table `kept`", "longer than that of `sales`"]);
    }
}

#[test]
fn every_edit_that_changes_a_result_is_followed() {
    let join = "SELECT count(*) AS n FROM stores a JOIN stores b ON a.parent = b.parent";
    let project = shop(&format!(
        "[views.v]\nsql = '{join}'\n[tables.t]\nsql = 'FROM v'\n[scripts.s]\nsql = 'CREATE FUNCTION f(a bigint) RETURN a + 1'"
    ));
    project.edit_model("#sales", "calculated.c = 'f(revenue)'");
    project.refresh();
    project.edit_model("a.parent = b.parent", "a.parent IS NOT DISTINCT FROM b.parent");
    project.refresh();
    assert_eq!(project.rows("FROM t"), ["2"]);
    project.edit_model("a + 1", "a / (a - 10)");
    assert_mentions(project.refresh_error(), &["column `c`", "division by zero"]);
}

#[test]
fn a_models_sql_sees_nothing_of_other_models() {
    let project = shop(
        "[views.'system.all_history']\nsql = 'SELECT 1'\n[tables.h]\nsql = 'SELECT model FROM system.all_history'",
    );
    project.refresh();
    assert_eq!(project.rows("SELECT count(*) FROM h"), ["0"]);
}
