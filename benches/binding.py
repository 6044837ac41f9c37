"""What the Python package adds to a query: the star's sixteen, and SELECT 1.

A time in Python runs from the SQL text to a `pyarrow.Table`. It takes turns with `tidemill bench`
on the same store, and caches are off in both. Install a release build of the package first, from
the same commit as the binary.
"""

import importlib.util

import pyarrow

from harness import data, overhead, suite, work
from harness.report import Verdict, arrow_rows
from harness.tidemill import star_model


def main() -> None:
    parser = work.options(__doc__)
    overhead.add_options(parser)
    args = work.start(parser)
    queries = suite.chosen(parser, overhead.QUERIES, args.only)
    if not args.prepare and importlib.util.find_spec("tidemill") is None:
        parser.error(f"tidemill is not installed: run `pip install {work.BENCHES.parent}/python`")
    data.star_duckdb(args.work, args.scale)
    if args.prepare:
        return

    import tidemill

    model = star_model(args.tidemill, args.work, args.scale, args.reuse_store)
    opened = tidemill.open(str(model.file), store=str(model.store))

    def fetch(sql: str) -> pyarrow.Table:
        return pyarrow.table(opened.sql(sql, no_cache=True))

    verdict = Verdict()
    python = overhead.Interface("Python", fetch, lambda sql: arrow_rows(fetch(sql)))
    overhead.compare(args, model, queries, [python], lambda _library_ms: 1, verdict)
    verdict.finish()


if __name__ == "__main__":
    main()
