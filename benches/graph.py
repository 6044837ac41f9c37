"""Planning and refreshing a model of 200 tables: five files, and levels of derived tables on them.

Each derived table joins two of the level before. The tables are small, so that the times are those
of the graph. Each is a whole process. The run fails unless an edit to a leaf processes that leaf
alone, and unless the last level equals DuckDB's.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import median

from harness import data, work
from harness.report import Verdict, median_ms, table
from harness.tidemill import Model, parquet_model

FILES = [f"file_{number}" for number in range(5)]
ROWS = 1000
WIDTH = 25
PLANNING_MS_MAX = 1000


def write_files(folder: Path) -> None:
    with data.connect() as db:
        for name in FILES:
            amount = f"(hash(id, '{name}') % 1000)::BIGINT"
            rows = db.sql(f"SELECT id, {amount} AS amount FROM range({ROWS}) AS ids(id)")
            rows.write_parquet(str(folder / f"{name}.parquet"))


def derived_tables(count: int, edit: int) -> dict[str, str]:
    """Each table's SQL, after that of its inputs. Only the last one's depends on `edit`."""
    tables: dict[str, str] = {}
    for number in range(count):
        level, place = divmod(number, WIDTH)
        inputs = list(tables)[(level - 1) * WIDTH : level * WIDTH] if level else FILES
        left, right = inputs[place % len(inputs)], inputs[(place + level + 1) % len(inputs)]
        constant = number + (edit if number == count - 1 else 0)
        tables[f"level_{level + 1}_{place}"] = (
            f"SELECT a.id, (a.amount + 2 * b.amount + {constant}) % 1000003 AS amount"
            f" FROM {left} a JOIN {right} b ON a.id = b.id"
        )
    return tables


def definition(files: Path, tables: Mapping[str, str]) -> str:
    derived = (f'\n[tables.{name}]\nsql = "{sql}"\n' for name, sql in tables.items())
    return parquet_model("graph", files) + "".join(derived)


def check_answers(model: Model, files: Path, tables: Mapping[str, str], verdict: Verdict) -> None:
    last = " UNION ALL ".join(f"SELECT '{name}', * FROM {name}" for name in list(tables)[-WIDTH:])
    sql = f"SELECT * FROM ({last}) AS last_level(name, id, amount) ORDER BY name, id"
    with data.connect() as db:
        for name in FILES:
            db.read_parquet(str(files / f"{name}.parquet")).create(name)
        for name, query in tables.items():
            db.sql(query).create(name)
        verdict.compare("the last level", db.execute(sql).fetchall(), model.query(sql))


def main() -> None:
    parser = work.options(__doc__)
    parser.add_argument("--tables", type=work.positive, default=200, help="default: 200")
    parser.add_argument("--runs", type=work.positive, default=5, help="of each case (default: 5)")
    args = work.start(parser)
    count = args.tables - len(FILES)
    if count < 1:
        parser.error(f"--tables must be more than the {len(FILES)} files")

    files = work.cached(args.work / "graph-files", write_files)
    tables = derived_tables(count, 0)
    leaf = list(tables)[-1]
    model = Model(args.tidemill, args.work / "runs" / "graph", definition(files, tables))
    verdict = Verdict()
    times: dict[str, list[float]] = defaultdict(list)
    processed: dict[str, int] = {}

    def refresh(case: str, expected: list[str]) -> None:
        done = model.refresh()
        times[case].append(done.seconds * 1000)
        processed[case] = len(done.processed)
        if sorted(done.processed) != sorted(expected):
            verdict.failed(case, f"processed {done.processed} in place of {expected}")

    refresh("first refresh", [*FILES, *tables])
    for edit in range(1, args.runs + 1):
        times["dry run, nothing changed"].append(median_ms(model.plan, 1))
        refresh("refresh, nothing changed", [])
        tables = derived_tables(count, edit)
        model.file.write_text(definition(files, tables))
        times["dry run, one leaf edited"].append(median_ms(model.plan, 1))
        refresh("refresh, one leaf edited", [leaf])
    check_answers(model, files, tables, verdict)

    medians = {case: median(ms) for case, ms in times.items()}
    target = f"under {PLANNING_MS_MAX:,} ms"
    table(
        f"A model of {args.tables} tables, median of {args.runs}",
        ["case", "tables processed", "ms", "target"],
        (
            [case, str(processed.get(case, "")), f"{ms:,.0f}", "" if case in processed else target]
            for case, ms in medians.items()
        ),
    )
    planning = max(ms for case, ms in medians.items() if case not in processed)
    verdict.target("planning", f"{planning:,.0f} ms", target, met=planning < PLANNING_MS_MAX)
    verdict.finish()


if __name__ == "__main__":
    main()
