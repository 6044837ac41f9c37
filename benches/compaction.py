"""A store after a year of small refreshes, beside a fresh load of the same rows.

Before each refresh PostgreSQL gets new rows for the day, and updates to rows of the last two weeks.
The model copies that table twice: with a rolling window and change detection, and by watermark.
A refresh every five minutes is `--refreshes-per-day 288`, which takes an hour or more.
"""

import re
from datetime import date, timedelta
from statistics import geometric_mean, median

from harness import data, work
from harness.postgres import (
    CREATE_SALES,
    INDEX_CHANGES,
    INDEX_DATE,
    TOTALS,
    Server,
    create_cluster,
    serve,
)
from harness.report import Verdict, megabytes, table
from harness.tidemill import Model

FIRST_DAY = date(2025, 1, 1)
RATIO_MAX = 1.2
INSERTS_PER_UPDATE = 20
# Longer than the refresh window, so that some updates reach the archive.
UPDATED_DAYS = 14
TABLES = ["windowed", "watermarked"]
QUERIES = ["kpi_cards", "monthly_trend_without_calendar", "matrix_on_fact_columns", "drill_through"]

MODEL = """\
name = "shop"

[sources.erp]
url = "{url}"

[tables.windowed]
source = "erp"
from = "public.sales"
lookback = "{lookback}"

[tables.windowed.incremental]
column = "order_date"
archive = "3 years"
refresh = "10 days"
detect_changes = "updated_at"

[tables.watermarked]
source = "erp"
from = "public.sales"
watermark = "updated_at"
lookback = "{lookback}"
"""

INSERT = """
    INSERT INTO sales
    SELECT id, 1, DATE '{day}', 1 + random() * 29999, 1 + random() * 39999, 1 + random() * 1999,
           (ARRAY['1-URGENT', '2-HIGH', '3-MEDIUM', '4-NOT SPECIFIED', '5-LOW'])[1 + random() * 4],
           (ARRAY['AIR', 'FOB', 'MAIL', 'RAIL', 'REG AIR', 'SHIP', 'TRUCK'])[1 + random() * 6],
           1 + random() * 49, gross, discount_pct, gross * (100 - discount_pct) / 100, gross * 0.6,
           clock_timestamp()
    FROM (SELECT id, 900 + random() * 100000 AS gross, (random() * 10)::integer AS discount_pct
          FROM generate_series({first_id}, {last_id}) AS id) AS new"""
UPDATE = """
    UPDATE sales SET quantity = quantity + 1, revenue = revenue + 1, updated_at = clock_timestamp()
    WHERE order_id = ANY (ARRAY(SELECT {last_id} - floor(random() * {reach})::bigint
                                FROM generate_series(1, {count})))"""


def age(model: Model, server: Server, days: int, refreshes_per_day: int, rows: int) -> list[float]:
    """Change the source and refresh, again and again. Returns each refresh's seconds."""
    batch = -(-rows // (days * refreshes_per_day))
    updates = -(-batch // INSERTS_PER_UPDATE)
    last_id = 0
    seconds = []
    for number in range(days):
        day = FIRST_DAY + timedelta(number)
        for _ in range(refreshes_per_day):
            reach = min(last_id, batch * refreshes_per_day * UPDATED_DAYS)
            server.execute(UPDATE.format(last_id=last_id, reach=reach, count=updates))
            server.execute(INSERT.format(day=day, first_id=last_id + 1, last_id=last_id + batch))
            last_id += batch
            seconds.append(model.refresh(day).seconds)
        if number % 30 == 0:
            server.execute("VACUUM ANALYZE sales")
            recent_ms = median(seconds[-refreshes_per_day:]) * 1000
            work.progress(f"{day}: {last_id:,} rows, a refresh takes {recent_ms:.0f} ms")
    return seconds


def on_table(name: str, sql: str) -> str:
    return re.sub(r"\bFROM sales\b", f"FROM {name}", sql)


def compare_speed(
    aged: Model, fresh: Model, queries: dict[str, str], runs: int, verdict: Verdict
) -> None:
    rows = []
    for name in TABLES:
        renamed = {query: on_table(name, sql) for query, sql in queries.items()}
        aged_ms, fresh_ms = aged.bench(renamed, runs), fresh.bench(renamed, runs)
        ratios = {query: aged_ms[query] / fresh_ms[query] for query in queries}
        for query, ratio in ratios.items():
            times = [f"{aged_ms[query]:.2f}", f"{fresh_ms[query]:.2f}"]
            rows.append([f"{name}: {query}", *times, f"{ratio:.2f}x"])
        mean = geometric_mean(ratios.values())
        verdict.at_most(f"{name}: query time, geometric mean", mean, RATIO_MAX)
    table(f"Queries, median of {runs}", ["query", "refreshed, ms", "fresh, ms", "ratio"], rows)


def compare_size(aged: Model, fresh: Model, verdict: Verdict) -> None:
    sizes = {
        f"{name}: partition bytes": (aged.partition_bytes(name), fresh.partition_bytes(name))
        for name in TABLES
    }
    sizes["store folder, with old versions"] = aged.store_bytes(), fresh.store_bytes()
    rows = []
    for name, (aged_bytes, fresh_bytes) in sizes.items():
        ratio = aged_bytes / fresh_bytes
        rows.append([name, megabytes(aged_bytes), megabytes(fresh_bytes), f"{ratio:.2f}x"])
        verdict.at_most(name, ratio, RATIO_MAX)
    table("Size", ["what", "refreshed, MB", "fresh, MB", "ratio"], rows)


def main() -> None:
    parser = work.options(__doc__)
    parser.add_argument("--days", type=work.positive, default=365, help="default: 365")
    parser.add_argument("--refreshes-per-day", type=work.positive, default=8, help="default: 8")
    parser.add_argument(
        "--rows", type=work.positive, default=1_000_000, help="at the end (default: a million)"
    )
    parser.add_argument(
        "--runs", type=work.positive, default=51, help="of each query (default: 51)"
    )
    parser.add_argument(
        "--lookback",
        default="1 second",
        help="how long a read is checked again; the default is short because a simulated day is",
    )
    args = work.start(parser)

    verdict = Verdict()
    folder = args.work / "runs" / "compaction"
    queries = {name: data.star_queries()[name] for name in QUERIES}
    with serve(create_cluster(work.emptied(folder / "postgres"))) as server:
        server.execute(f"{CREATE_SALES.format(key_type='bigint')}; {INDEX_DATE}; {INDEX_CHANGES}")
        server.execute("SELECT setseed(0)")
        definition = MODEL.format(url=server.url, lookback=args.lookback)
        aged = Model(args.tidemill, folder / "refreshed", definition)
        seconds = age(aged, server, args.days, args.refreshes_per_day, args.rows)
        fresh = Model(args.tidemill, folder / "fresh", definition)
        fresh_load = fresh.refresh(FIRST_DAY + timedelta(args.days - 1))

        for query, sql in {"totals": TOTALS, **queries}.items():
            answer = server.rows(sql)
            for model in aged, fresh:
                for name in TABLES:
                    label = f"{query} on {model.folder.name} {name}"
                    verdict.compare(label, answer, model.query(on_table(name, sql)))
        [(rows,)] = server.rows("SELECT count(*) FROM sales")

    tenth = -(-len(seconds) // 10)
    table(
        f"{len(seconds):,} refreshes over {args.days} days, ending with {rows:,} rows",
        ["refresh", "ms"],
        [
            ["median of the first tenth", f"{median(seconds[:tenth]) * 1000:.0f}"],
            ["median of the last tenth", f"{median(seconds[-tenth:]) * 1000:.0f}"],
            ["slowest", f"{max(seconds) * 1000:.0f}"],
            ["fresh load", f"{fresh_load.seconds * 1000:.0f}"],
        ],
    )
    compare_speed(aged, fresh, queries, args.runs, verdict)
    compare_size(aged, fresh, verdict)
    verdict.finish()


if __name__ == "__main__":
    main()
