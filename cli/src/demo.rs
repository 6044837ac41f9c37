//! `demo`: the main job from end to end, on a SQLite database that it makes.

use std::path::PathBuf;

use tidemill::{QueryOptions, RefreshOptions};

use crate::arguments::Common;
use crate::refresh::refresh;
use crate::{Result, query};

const MODEL: &str = r#"name = "shop"

[sources.erp]
url = "sqlite:shop.db"

[tables.sales]
source = "erp"
from = "sales"

[tables.sales.incremental]
column = "order_date"
archive = "2 years"
refresh = "7 days"
detect_changes = "updated_at"

[tables.stores]
source = "erp"
from = "stores"
"#;

const CREATE: &str = "
    CREATE TABLE stores (store_id INTEGER PRIMARY KEY, city TEXT, region TEXT);
    INSERT INTO stores VALUES (1, 'Lisbon', 'South'), (2, 'Naples', 'South'), (3, 'Bergen', 'North'),
        (4, 'Turku', 'North'), (5, 'Ghent', 'West'), (6, 'Gdansk', 'East');
    CREATE TABLE sales (order_id INTEGER PRIMARY KEY, order_date DATE, store_id INTEGER, revenue DECIMAL(10, 2), updated_at DATETIME);
    WITH RECURSIVE orders(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM orders WHERE id < 200000)
    INSERT INTO sales SELECT id, date('now', -((200000 - id) / 300) || ' days'), id * id % 11 % 6 + 1, (id * 7919 % 20000 + 199) / 100.0,
        datetime('now', -((200000 - id) / 300 + 1) || ' days') FROM orders;";

const CHANGE: &str = "
    INSERT INTO sales VALUES (200001, date('now'), 3, 49.90, strftime('%Y-%m-%d %H:%M:%f', 'now', '-5 seconds'));
    UPDATE sales SET revenue = revenue + 10, updated_at = strftime('%Y-%m-%d %H:%M:%f', 'now', '-5 seconds') WHERE order_id IN (199500, 1000);
    DELETE FROM sales WHERE order_id = 199000;";

const DASHBOARD: &str = "SELECT region, count(*) AS orders, sum(revenue) AS revenue
FROM sales JOIN stores USING (store_id) GROUP BY region ORDER BY revenue DESC";

pub async fn run(kept: Option<PathBuf>, common: &Common) -> Result {
    let temporary = tempfile::Builder::new().prefix("tidemill-demo").tempdir()?;
    let folder = kept.clone().unwrap_or_else(|| temporary.path().to_owned());
    let (model_file, database) = (folder.join("shop.toml"), folder.join("shop.db"));
    if let Some(existing) = [&model_file, &database].into_iter().find(|file| file.exists()) {
        return Err(format!("{} exists already; give the demo another folder", existing.display()).into());
    }
    std::fs::create_dir_all(&folder)
        .and_then(|()| std::fs::write(&model_file, MODEL))
        .map_err(|error| format!("{}: {error}", folder.display()))?;
    let source = rusqlite::Connection::open(&database)?;
    source.execute_batch(CREATE)?;
    let (model, format) = (common.working(&model_file)?, common.format);

    eprintln!(
        "1. A SQLite database with 200,000 orders, and this model:\n\n{MODEL}\n2. The first refresh loads everything.\n"
    );
    refresh(&model, RefreshOptions::default(), format).await?;
    eprintln!(
        "\n3. The source gains an order, loses one, and edits a recent and an archived one. The next refresh reads only what it must.\n"
    );
    source.execute_batch(CHANGE)?;
    refresh(&model, RefreshOptions::default(), format).await?;
    eprintln!("\n4. A dashboard query:\n\n{DASHBOARD}\n");
    query(&model, DASHBOARD, QueryOptions::default(), format).await?;
    match kept {
        Some(_) => eprintln!("\nNext, try: tidemill partitions {}", model_file.display()),
        None => eprintln!("\nTo keep these files and go on with them, give a folder: tidemill demo shop"),
    }
    Ok(())
}
