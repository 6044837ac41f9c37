//! Relationships and measures.

use tidemill::{ErrorKind, RefreshOptions};

use crate::support::*;

pub const MODEL: &str = r#"
[relationships]
sales_store = { from = "sales.store", to = "Stores.id" }
sales_day = { from = "sales.day", to = "calendar.day" }
sales_shipped = { from = "sales.shipped", to = "calendar.day", active = false }
budget_store = { from = "budget.store", to = "stores.id" }
[measures]
revenue = { table = "sales", sql = "sum(amount)" }
orders = { table = "sales", sql = "count(*)" }
margin = { table = "sales", sql = "measure(revenue) - sum(cost)" }
planned = { table = "budget", sql = "sum(amount)" }
gap = { sql = "measure(revenue) - measure(planned)" }
shipped = { sql = "measure(revenue)", using = ["sales_shipped"] }
to_date = { year_to_date = "revenue", date = "sales.day" }
before = { same_period_last_year = "revenue", date = "sales.day" }
calendar_to_date = { year_to_date = "revenue", date = "calendar.day" }
calendar_before = { same_period_last_year = "calendar_to_date", date = "calendar.day" }
[tables.calendar]
sql = "SELECT DATE '2024-01-01' + value::int AS day, year(DATE '2024-01-01' + value::int) AS year FROM range(731)"
"#;

pub fn stores(more: &str) -> Project {
    let tables = ["sales", "Stores", "budget"]
        .map(|name| format!("[tables.{name}]\nsource = 'files'\nfrom = '{name}.csv'\n#{name}\n"));
    let project = Project::new(&format!(
        "[sources.files]\nurl = '.'\n{}{}{more}",
        tables.concat(),
        MODEL.replace("year(", "date_part('year', ")
    ));
    project.write("Stores.csv", "id,Region\n1,north\n2,o''s\\\n3,east\n");
    project.write("budget.csv", "store,amount\n1,5\n1,6\n3,7\n");
    project.write("sales.csv", "store,day,shipped,amount,cost\n1,2024-01-10,2024-02-01,1,1\n1,2024-02-29,2025-01-01,2,1\n2,2025-01-05,,40,1\n1,2025-02-10,,80,1\n9,2025-03-01,,100,1\n");
    project
}

#[test]
fn measures_of_two_facts_never_multiply_each_others_rows() {
    let project = stores("[tables.gaps]\nsql = 'SELECT stores.region, measure(gap)'");
    assert_mentions(
        project.model().refresh(&RefreshOptions::default()).unwrap().warnings.concat(),
        &["`sales_store`", "orphans = 1"],
    );
    for (sql, expected) in [
        ("SELECT measure(revenue), measure(planned), measure(margin)", "223|18|218"),
        (
            "SELECT stores.\"Region\", measure(orders), measure(planned) ORDER BY 1",
            "east|NULL|7 north|3|11 o''s\\|1|NULL NULL|1|NULL",
        ),
        ("SELECT measure(revenue) WHERE stores.region = 'o''''s\\' OR amount = 1", "41"),
        (
            "SELECT upper(stores.region) AS r, measure(revenue) GROUP BY r HAVING measure(orders) > 1 ORDER BY measure(margin)",
            "NORTH|83",
        ),
        ("SELECT calendar.year, measure(shipped) ORDER BY 1", "2024|1 2025|2 NULL|220"),
        (
            "SELECT s.region, measure(margin) FROM sales x JOIN stores s ON store = id WHERE id = 1 GROUP BY 1",
            "north|80",
        ),
        ("WITH sales AS (SELECT 5 AS amount) SELECT measure(revenue)", "223"),
        (
            "SELECT stores.region, measure(revenue) AS r, row_number() OVER (ORDER BY stores.\"region\") HAVING r = 83",
            "north|83|1",
        ),
        ("SELECT gap FROM gaps WHERE region = 'north'", "72"),
        ("SELECT measure(revenue) - (SELECT measure(revenue) WHERE store = 1)", "140"),
    ] {
        assert_eq!(project.rows(sql).join(" "), expected, "{sql}");
    }
    for (sql, expected) in [
        ("SELECT measure(revenue) FROM sales JOIN budget USING (store)", "may repeat the rows of `sales`"),
        ("SELECT calendar.year, measure(planned)", "no relationship leads from `budget` to `calendar`"),
        ("SELECT measure(revenue) FROM sales, stores", "may repeat the rows of `sales`"),
        ("SELECT measure(orders) FROM stores LEFT JOIN sales ON store = id", "or add some"),
        ("SELECT (SELECT measure(revenue) WHERE sales.store = stores.id) FROM stores", "the query around it"),
        ("SELECT measure(revenu)", "did you mean `revenue`?"),
    ] {
        assert_mentions(project.query_error(sql), &[expected]);
    }
}

#[test]
fn year_to_date_and_last_year_look_past_the_filter() {
    for calendar in ["to = \"calendar.day\" }", "to = \"calendar.day\", active = false }"] {
        let project = stores("");
        project.edit_model("#sales", "calculated.its_year = \"date_part('year', day)\"");
        project.edit_model("to = \"calendar.day\" }", calendar);
        let has_calendar = !calendar.contains("false");
        if !has_calendar {
            project.edit_model("revenue\", date = \"calendar.day", "revenue\", date = \"sales.day");
            project.edit_model("to_date\", date = \"calendar.day", "to_date\", date = \"sales.day");
        }
        project.refresh();
        let by_calendar = [
            ("SELECT measure(calendar_to_date), measure(calendar_before) WHERE calendar.day = '2025-02-15'", "120|1"),
            (
                "SELECT calendar.year, measure(to_date), measure(before), measure(calendar_before) ORDER BY 1",
                "2024|3|NULL|NULL 2025|220|3|3",
            ),
        ];
        for (sql, expected) in [
            (
                "SELECT month, measure(revenue), measure(to_date), measure(before) WHERE day >= '2025-02-01' AND day < '2025-05-01' ORDER BY 1",
                "2025-02-01|80|120|2 2025-03-01|100|220|NULL 2025-04-01|NULL|220|NULL",
            ),
            ("SELECT measure(to_date), measure(calendar_before) WHERE stores.region = 'north' AND day = '2025-02-15'", "80|1"),
            ("SELECT measure(revenue), measure(before) WHERE its_year = 2025", "220|3"),
        ].into_iter().chain(by_calendar.into_iter().filter(|_| has_calendar)) {
            assert_eq!(project.rows(&sql.replace("month", "date_trunc('month', day)::date")).join(" "), expected, "{sql}");
        }
    }
}

#[test]
fn a_question_needs_no_sql() {
    let project = stores("");
    project.refresh();
    let question = r#"{"measures": ["revenue"], "by": ["stores.region", "year(sales.day)"], "order_by": ["-revenue"], "limit": 2,
        "filters": [{"column": "year(sales.day)", "value": 2025}, {"column": "stores.region", "op": "!=", "value": ["o''s\\", "x') OR true --"]}]}"#;
    let sql = serde_json::from_str::<tidemill::Question>(question).unwrap().sql().unwrap();
    assert_eq!(project.rows(&sql), ["NULL|2025-01-01|100", "north|2025-01-01|80"]);
}

#[test]
fn a_model_whose_joins_or_measures_cannot_be_right_is_refused() {
    let project = stores("");
    project.refresh();
    for (from, to, expected) in [
        ("sum(cost)", "measure(margin)", "cycle: margin -> margin"),
        ("sum(cost)", "cost", "must aggregate"),
        ("count(*)", "abs(amount)", "measure `orders`"),
        ("count(*)", "count(nothing)", "measure `orders`"),
        (", active = false", " ", "sales -(sales_day)-> calendar, and sales -(sales_shipped)-> calendar"),
    ] {
        let whole = std::fs::read(project.path("model.toml")).unwrap();
        project.edit_model(from, to);
        let error = project
            .open_with(Default::default())
            .and_then(|model| model.refresh(&RefreshOptions::default()))
            .unwrap_err();
        assert_mentions(error, &[expected]);
        project.write("model.toml", whole);
    }
    project.write("Stores.csv", "id,Region\n1,north\n1,south\n");
    let error = project.refresh_error();
    assert_eq!(error.kind(), ErrorKind::CheckFailed);
    assert_mentions(error, &["relationship `sales_store`", "several rows with (id = 1)"]);
}
