//! Row-level security.

use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::json;
use tidemill::{QueryOptions, Viewer};

use crate::measures::stores;
use crate::random_queries::{make_tables, some_query};
use crate::random_refreshes::seeds;
use crate::support::*;

const ROLES: &str = r#"
[tables.totals]
sql = "SELECT store, sum(amount) AS amount FROM sales GROUP BY 1"
[views]
big = { sql = "SELECT * FROM sales WHERE amount > 1" }
costs = { sql = "SELECT cost FROM sales" }
[roles.store]
members = ["ann", "north"]
issuers = ["app"]
filters.stores = "region = current_user OR id = attribute('store')::int"
hidden = ["budget", "sales.cost"]
[roles.planner]
members = ["bob"]
filters = { sales = "false", totals = "store = 9" }
"#;

fn viewer(name: &str, attribute: &str, value: &str) -> Viewer {
    Viewer { name: name.to_owned(), role: None, attributes: [(attribute.to_owned(), value.to_owned())].into() }
}

#[test]
fn generated_queries_see_a_model_that_holds_only_the_viewers_rows() {
    for seed in seeds(4) {
        let (mut random, database) = (StdRng::seed_from_u64(seed + 100), Database::new());
        database.run(&format!("SELECT setseed({seed} / 1e9)"));
        make_tables(&mut random, &database);
        let live = ["", "mode = 'direct'"][usize::from(seed % 4 == 3)];
        let tables = ["d", "e", "f"].map(|name| format!("[tables.{name}]\nsource = 'db'\nfrom = '{name}'\n")).concat();
        let security = "[relationships]\nfd = { from = 'f.k', to = 'd.dk' }\nde = { from = 'd.r', to = 'e.er' }
            [roles.top]\nmembers = ['*']\nfilters = { e = \"top = attribute('top')\", f = 'id % 3 > 0' }";
        let whole = Project::on(&database, &format!("{tables}{live}\n{security}"));
        whole.refresh();
        database.run(
            "CREATE SCHEMA own; CREATE TABLE own.e AS SELECT * FROM e WHERE top = 'top 1'; CREATE TABLE own.d AS SELECT * FROM d WHERE r IN (SELECT er FROM own.e);
             CREATE TABLE own.f AS SELECT * FROM f WHERE id % 3 > 0 AND k IN (SELECT dk FROM own.d)",
        );
        let own = Project::on(&database, &tables.replace("from = '", "from = 'own."));
        own.refresh();
        let (whole, own) = (whole.model(), own.model());
        let [other, seen] = ["top 0", "top 1"].map(|top| whole.seen_by(viewer("ann", "top", top)));
        for sql in (0..25).map(|_| some_query(&mut random)) {
            let run = |model| {
                rows_of(model, &sql, QueryOptions::default())
                    .unwrap_or_else(|error| panic!("seed {seed}: {sql}: {error}"))
            };
            drop([&whole, &other].map(run));
            assert_same_rows(run(&seen), run(&own), &format!("seed {seed}: {sql}"));
        }
    }
}

#[test]
fn a_viewer_learns_nothing_of_what_is_filtered_or_hidden() {
    let project = stores(ROLES);
    project.edit_model("#sales", "calculated = { profit = 'amount - cost', twice = 'amount * 2' }\nlookups.region = { table = 'stores', on = ['store'], to = ['id'] }");
    project.refresh();
    let model = project.model();
    let ask = |who: Viewer, sql: &str| {
        rows_of(&model.seen_by(who), sql, QueryOptions::default())
            .map_or_else(|error| error.to_string(), |rows| rows.join(" "))
    };
    let ann = |sql: &str| ask(viewer("ann", "store", "2"), sql);
    assert_eq!(ann("FROM sales"), "2|2025-01-05|NULL|40|o''s\\|80");
    assert_eq!(ann("SELECT count(*), measure(revenue), (SELECT count(*) FROM big) FROM sales"), "1|40|1");
    assert_eq!(
        ann(
            "SELECT DISTINCT table_name FROM information_schema.tables WHERE table_schema <> 'information_schema' AND table_type <> 'VIEW' ORDER BY 1"
        ),
        "sales stores"
    );
    // Each would fail on a row of another store.
    assert_eq!(ann("SELECT count(*) FROM sales WHERE 1 / (amount - 80) < 1"), "1");
    assert_eq!(
        ann(
            "SELECT 0 UNION ALL SELECT id FROM stores WHERE (CASE WHEN id <> 2 THEN region ELSE '0' END)::int = 0 ORDER BY 1"
        ),
        "0 2"
    );
    assert_eq!(ann("SELECT sum(amount * 200000000000000000) FROM sales"), "8000000000000000000");
    for (sql, expected) in [
        ("FROM budge", "there is no table"),
        ("FROM totals", "there is no table"),
        ("SELECT profit FROM sales", "No field named"),
        ("SELECT measure(margin)", "there is no measure"),
        ("SELECT zzzzzz.a, measure(revenue)", "there is no table"),
        ("FROM costs", "there is no table"),
        ("EXPLAIN FROM sales", "your role does not see"),
        ("FROM system.partitions", "system"),
        ("SELECT 1 / (amount - 40) FROM sales", "division by zero"),
    ] {
        let message = ann(sql);
        assert!(
            message.contains(expected) && !message.contains("budget") && !message.contains('|'),
            "{sql}: {message}"
        );
    }
    assert_eq!(ask(viewer("north", "", ""), "SELECT measure(revenue)"), "83");
    assert_eq!(ask(viewer("ann", "", ""), "SELECT count(*) FROM sales"), "0");
    assert_mentions(ask(viewer("ann", "store", "1' OR '1' = '1"), "FROM sales"), &["filter cannot be applied"]);
    assert_eq!(ann("SELECT count(*) FROM information_schema.columns WHERE table_name = 'stores'"), "2");
    assert_eq!(ask(viewer("bob", "", ""), "SELECT amount, (SELECT count(*) FROM sales) FROM totals"), "100|0");
    assert_mentions(ask(viewer("eve", "", ""), "SELECT 1"), &["eve has none"]);

    project.edit_model("region = current_user", "region::int = 1");
    project.refresh();
    let message = ann("FROM sales");
    assert!(message.contains("filter cannot be applied") && !message.contains("north"), "{message}");
    project.edit_model("sales.cost", "sales.cots");
    assert_mentions(project.refresh_error(), &["role `store`", "cots"]);
}

#[test]
fn every_interface_of_the_server_applies_roles() {
    let project = stores(ROLES);
    for user in ["north", "eve", "app"] {
        project.run_with(&["user", "add", user], "a password").unwrap();
        project.run(&format!("user grant {user} shop reader")).unwrap();
    }
    let served = Served::start(&project, "model.toml --cors-origin https://app.example.com");
    let [north, eve, app] = ["north", "eve", "app"].map(|user| format!("{user}:a password"));
    let (login, revenue) = ("user=north password='a password'", json!({ "question": { "measures": ["revenue"] } }));
    assert_eq!(served.psql("", "SELECT measure(revenue)").unwrap(), "223");
    assert_eq!(served.psql(login, "SET TIME ZONE 'Asia/Tokyo'; SELECT measure(revenue)").unwrap(), "83");
    assert_eq!(
        served
            .psql(login, "SELECT relname, reltuples FROM pg_class WHERE relkind = 'r' ORDER BY 1")
            .unwrap()
            .replace(".0", ""),
        "Stores|0\nsales|0"
    );
    assert_mentions(served.psql(login, "\\d sales").unwrap(), &["amount"]);
    assert_eq!(
        served.psql(login, "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE contype = 'f'").unwrap(),
        "FOREIGN KEY (store) REFERENCES \"Stores\"(id)"
    );
    assert_mentions(served.psql("user=eve password='a password'", "SELECT 1").unwrap_err(), &["no model"]);
    assert_eq!(served.ask_as(&eve, "GET /api/models", "").1, json!([]));
    assert_eq!(served.ask_as(&north, "GET /api/history", "").1, json!([]));
    for line in ["GET /api/models/shop/history", "GET /api/models/shop/partitions", "GET /api/models/shop/runs/1"] {
        assert_eq!([&north, &eve].map(|login| served.ask_as(login, line, "").0), [403, 404], "{line}");
    }
    let details = served.ask_as(&north, "GET /api/models/shop", "").1;
    assert_eq!((&details["rows"], &details["tables"]), (&json!(0), &json!([])));
    let fields = served.ask_as(&north, "GET /api/models/shop/fields", "").1.to_string();
    assert!(
        fields.contains("revenue") && !["margin", "budget", "cost"].iter().any(|name| fields.contains(name)),
        "{fields}"
    );

    let wanted = json!({ "role": "store", "attributes": { "store": 2 } });
    assert_eq!(served.ask_as(&north, "POST /api/models/shop/tokens", &wanted).0, 403);
    let [token, admins] = [&app, &format!("admin:{ADMIN_PASSWORD}")].map(|login| {
        served.ask_as(login, "POST /api/models/shop/tokens", &wanted).1["token"].as_str().unwrap().to_owned()
    });
    for token in [&token, &admins] {
        assert_eq!(served.ask_as(token, "POST /api/models/shop/query", &revenue).1, json!([{ "revenue": 40 }]));
        for (line, body) in [
            ("POST /api/models/shop/tokens", &wanted),
            ("POST /api/models/shop/refresh", &json!({})),
            ("GET /metrics", &json!({})),
        ] {
            assert_eq!(served.ask_as(token, line, body).0, 403, "{line}");
        }
    }
    for (origin, is_allowed) in [("https://app.example.com", true), ("https://other.example.com", false)] {
        let answer = served.request("OPTIONS /api/models/shop/query").header("Origin", origin).send().unwrap();
        assert_eq!(answer.headers().contains_key("access-control-allow-origin"), is_allowed);
    }

    project.edit_model("issuers = [\"app\"]", "");
    project.edit_model("region = current_user", "id = 2");
    let script = format!(
        "SELECT measure(revenue);\n\\! cd {} && {} refresh model.toml >/dev/null 2>&1\nSELECT measure(revenue);",
        project.path("").display(),
        env!("CARGO_BIN_EXE_tidemill")
    );
    project.write("script.sql", script);
    assert_eq!(
        assert_succeeds(served.connected(
            std::process::Command::new("psql").args(["-XAtq", "-d", login, "-f"]).arg(project.path("script.sql"))
        )),
        "83\n40\n"
    );
    assert_eq!(served.ask_as(&token, "POST /api/models/shop/query", &revenue).0, 404);
}

#[test]
fn each_user_has_limits_of_their_own() {
    let project = crate::derived::shop("");
    project.run_with(&["user", "add", "ann"], "a password").unwrap();
    project.run("user grant ann shop reader").unwrap();
    project.run("user set ann --max-queries 1 --max-memory 1MB").unwrap();
    let (served, login) = (Served::start(&project, "model.toml"), "user=ann password='a password'");
    let large = "SELECT count(*) FROM range(500000) a JOIN range(500000) b USING (value)";
    assert_mentions(served.psql(login, large).unwrap_err(), &["your queries together may use 1 MB"]);
    assert_eq!(served.psql("", large).unwrap(), "500000");
    let two = "BEGIN; DECLARE c CURSOR FOR FROM range(100000000); SELECT count(*) FROM sales";
    assert_mentions(served.psql(login, two).unwrap_err(), &["1 queries at once"]);
    eventually("the first has ended", || served.psql(login, "SELECT count(*) FROM sales").is_ok());
}
