//! Real-time and direct tables.

use tidemill::{ErrorKind, QueryOptions};

use crate::support::*;

const CALENDAR: &str = "[tables.calendar]\nsource = 'db'\nfrom = 'calendar'\n";

fn hybrid() -> (Database, Proxy, Project) {
    let (database, proxy) = (sales_database(), Proxy::start());
    database.run("CREATE TABLE calendar AS SELECT day::date AS date, extract(year FROM day)::int AS year, extract(month FROM day)::int AS month FROM generate_series(DATE '2024-01-01', '2025-12-31', '1 day') day");
    let project = Project::new(&format!(
        "[sources.db]\nurl = '{}'\n{}{CALENDAR}",
        database.url_at(proxy.port),
        windowed_sales("real_time = true")
    ));
    project.refresh();
    database.run("INSERT INTO sales SELECT 9000 + n, DATE '2025-03-20' + n % 30, n % 13, 'note ' || n % 9, NULL FROM generate_series(1, 5000) n");
    (database, proxy, project)
}

#[test]
fn a_query_across_the_seam_gives_the_source_s_answer_however_late_the_refresh() {
    let (database, proxy, project) = hybrid();
    assert_eq!(
        project.rows("SELECT name, range_start, range_end FROM system.partitions WHERE mode = 'live'"),
        ["live|2025-03-20|NULL"]
    );
    project.set_day("2025-04-02");
    for (sql, is_aggregated_at_source) in [
        (
            "SELECT count(*), sum(amount), avg(amount), avg(id), min(day), max(updated_at), count(updated_at) FROM sales",
            true,
        ),
        (
            "SELECT note, sum(amount * 2 - id), sum(CASE WHEN note = 'note 1' THEN amount ELSE 0 END) FROM sales WHERE amount > 3 GROUP BY 1",
            true,
        ),
        (
            "SELECT year, month, sum(amount), count(*) FILTER (WHERE amount > 5) FROM sales JOIN calendar ON day = date GROUP BY ROLLUP (1, 2)",
            true,
        ),
        (
            "SELECT month, count(DISTINCT note), min(note) FROM sales s LEFT JOIN calendar c ON s.day = c.date WHERE note LIKE '%1' GROUP BY 1",
            true,
        ),
        ("SELECT DISTINCT note FROM sales", true),
        ("SELECT count(*), sum(amount) FROM sales WHERE note = 'none'", true),
        (
            "SELECT a.month, count(*) FROM sales JOIN calendar a ON day = a.date JOIN calendar b ON a.month = b.month AND b.date < '2024-01-05' GROUP BY 1",
            true,
        ),
        ("SELECT sum(length(note)), stddev(id) FROM sales", false),
        ("SELECT sum(amount * month) FROM sales JOIN calendar ON day = date", false),
        ("SELECT date, count(id) FROM calendar LEFT JOIN sales ON day = date GROUP BY 1", false),
        ("SELECT count(*) FROM sales a JOIN sales b USING (id)", false),
        ("SELECT * FROM sales WHERE day >= '2025-03-19' AND amount < 2", false),
    ] {
        let sql = sql.replace("ROLLUP (1, 2)", "ROLLUP (year, month)");
        proxy.set(Fault::None);
        project.assert_same(&database, &sql);
        assert!(
            !is_aggregated_at_source || proxy.received_bytes() < 20_000,
            "{sql} fetched {} bytes",
            proxy.received_bytes()
        );
        assert_same_rows(rows_of(&project.model(), &sql, PLAIN).unwrap(), database.rows(&sql), &sql);
    }
    project.refresh();
    project.assert_same(&database, ALL_SALES);
}

#[test]
fn a_query_that_excludes_the_live_range_never_contacts_the_source() {
    let (database, proxy, project) = hybrid();
    proxy.set(Fault::CutAfter(0));
    for condition in [
        "day < '2025-03-20'",
        "day BETWEEN '2024-02-01' AND '2025-03-19'",
        "day IN ('2024-01-01', '2024-01-03', '2024-01-05', '2024-01-07') OR day IS NULL",
        "extract(year FROM day) = 2024",
        "date_trunc('month', day) <= '2025-02-01'",
        "day IN (SELECT date FROM calendar WHERE year = 2024)",
        "day <= (SELECT max(date) FROM calendar WHERE year = 2024)",
        "EXISTS (SELECT 1 FROM calendar WHERE year = 2024 AND month = 5 AND day BETWEEN date - 1 AND date)",
        "day < current_date - INTERVAL '10 years'",
    ] {
        project.assert_same(&database, &format!("SELECT count(*), sum(amount) FROM sales WHERE {condition}"));
    }
    project.assert_same(
        &database,
        "SELECT month, sum(amount) FROM sales JOIN calendar ON day = date WHERE year = 2025 AND month < 3 GROUP BY 1",
    );
    project.assert_same(&database, "SELECT id FROM calendar c JOIN sales s ON c.date = s.day WHERE year = 2024");
    assert_eq!(proxy.sent(), "");
    for sql in [
        "SELECT count(*) FROM sales WHERE day <= '2025-03-20'",
        "SELECT count(*) FROM sales JOIN calendar ON day = date WHERE month < 4",
    ] {
        let error = project.query_error(sql);
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert_mentions(error, &["live rows of table `sales`", "source `db`"]);
    }
}

#[test]
fn a_direct_table_is_sent_columns_filters_and_limits() {
    let (database, proxy) = (sales_database(), Proxy::start());
    let project = Project::new(&format!(
        "[sources.db]\nurl = '{}'\n[tables.sales]\nsource = 'db'\nfrom = 'sales'\nmode = 'direct'",
        database.url_at(proxy.port)
    ));
    assert_eq!(project.refresh().rows_read, 0);
    database.run(r"UPDATE sales SET note = 'it''s a \ test' WHERE id < 4");
    proxy.set(Fault::None);
    let model = project.model();
    assert_eq!(
        rows_of(&model, r"SELECT note FROM sales WHERE note = 'it''s a \ test' LIMIT 2", QueryOptions::default())
            .unwrap()
            .len(),
        2
    );
    assert_mentions(proxy.sent(), &["COPY (SELECT \"note\" FROM sales WHERE", "LIMIT 2"]);
    // The connection that the model keeps is gone by its next query.
    database.run("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'tidemill' AND datname = current_database()");
    assert_eq!(rows_of(&model, "SELECT count(*) FROM sales", QueryOptions::default()).unwrap(), ["4450"]);
    assert_eq!(rows_of(&model, "SELECT 1 FROM sales LIMIT 3", QueryOptions::default()).unwrap().len(), 3);
    database.run("ALTER TABLE sales ALTER id TYPE float8");
    assert_mentions(rows_of(&model, "SELECT id FROM sales", QueryOptions::default()).unwrap_err(), &["`id` changed"]);
}

#[test]
fn live_and_imported_rows_are_judged_alike() {
    let database = Database::new();
    database.run(
        "CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false); CREATE TYPE size AS ENUM ('small', 'large');
         CREATE TABLE t (day date, name text COLLATE blind, code char(4), size size, amount numeric(6, 2), tag uuid);
         INSERT INTO t SELECT day, name, name, (ARRAY['small', 'large'])[n % 2 + 1]::size, (ARRAY['NaN', '1.5'])[n % 2 + 1]::numeric, md5(name)::uuid
         FROM unnest(ARRAY['ab', 'AB', 'ab ', 'B', 'é']) WITH ORDINALITY u(name, n), unnest(ARRAY[DATE '2025-03-01', '2025-03-25']) day",
    );
    let project = Project::on(
        &database,
        "[tables.t]\nsource = 'db'\nfrom = 't'\n[tables.t.incremental]\ncolumn = 'day'\narchive = '1 year'\nrefresh = '5 days'\nreal_time = true",
    );
    project.refresh();
    for condition in [
        "name = 'ab'",
        "name <> 'ab'",
        "name < 'a'",
        "name IN ('AB', 'b', 'x', 'y')",
        "code = 'ab'",
        "code = 'ab '",
        "size > 'medium'",
        "size = 'unknown'",
        "amount > 1",
        "amount IS NULL",
        "amount < 1.501",
        "tag = '187ef443-6122-d1cc-2f40-dc2b92f0eba0'",
        "tag = '187EF443-6122-D1CC-2F40-DC2B92F0EBA0'",
        "tag > '5'",
    ] {
        let part = |day: &str| {
            project.rows(&format!(
                "SELECT name, count(*), sum(amount), max(amount) FROM t WHERE day = '{day}' AND {condition} GROUP BY 1"
            ))
        };
        assert_same_rows(part("2025-03-25"), part("2025-03-01"), condition);
    }
}
