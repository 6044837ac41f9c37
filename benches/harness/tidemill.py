"""Runs the `tidemill` binary as a user would."""

import csv
import io
import json
import shlex
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from harness.data import WINDOW_DAYS
from harness.work import emptied, folder_bytes, progress


class Failure(SystemExit):
    """A command that failed. Unless it is caught, it ends the benchmark with its message."""


@dataclass(frozen=True)
class Refresh:
    """One `tidemill refresh` process, from its start to its exit."""

    seconds: float
    rows_read: int


class Model:
    """A model file and its store, both made anew in `folder` and left there to be inspected.

    With `reuse`, a store that an earlier run filled from the same definition is kept.
    """

    def __init__(self, binary: Path, folder: Path, definition: str, *, reuse: bool = False) -> None:
        self.binary = binary
        self.file = folder / "model.toml"
        self.store = folder / "store"
        self._marker = folder / ".refreshed"
        self.reused = reuse and self._marker.exists() and self.file.read_text() == definition
        self.folder = folder if self.reused else emptied(folder)
        self.file.write_text(definition)

    def refresh(self, as_of: date | None = None, *, wrapper: Sequence[str] = ()) -> Refresh:
        started = time.perf_counter()
        output = self._run("refresh", *(["--as-of", str(as_of)] if as_of else []), wrapper=wrapper)
        seconds = time.perf_counter() - started
        self._marker.touch()
        return Refresh(seconds, sum(table["rows_read"] for table in json.loads(output)))

    def fill(self, as_of: date | None = None) -> None:
        """Refresh, unless the store is reused."""
        if self.reused:
            progress(f"reusing {self.store}")
            return
        progress(f"refreshing {self.file} into {self.store}")
        refresh = self.refresh(as_of)
        progress(f"read {refresh.rows_read:,} rows in {refresh.seconds:.1f} s")

    def write_queries(self, queries: Mapping[str, str], name: str = "queries.sql") -> Path:
        file = self.folder / name
        file.write_text("".join(f"-- {name}\n{sql};\n" for name, sql in queries.items()))
        return file

    def bench(self, queries: Mapping[str, str], runs: int) -> dict[str, float]:
        """Each query's median in milliseconds, after one warm-up, with caches off."""
        file = self.write_queries(queries, "timed.sql")
        output = self._run("bench", str(file), "--no-cache", "--runs", str(runs))
        return {row["name"]: row["median_ms"] for row in json.loads(output)}

    def query(self, sql: str) -> list[list[str]]:
        """The answer's rows as CSV prints them, so that no decimal passes through a float."""
        output = self._run("query", sql, "--no-cache", output="csv")
        _header, *rows = csv.reader(io.StringIO(output))
        return [row or [""] for row in rows]

    def partition_bytes(self, table: str) -> int:
        partitions: list[dict[str, Any]] = json.loads(self._run("partitions"))
        return sum(row["bytes"] for row in partitions if row["table_name"] == table)

    def store_bytes(self) -> int:
        return folder_bytes(self.store)

    def _run(
        self, verb: str, *arguments: str, output: str = "json", wrapper: Sequence[str] = ()
    ) -> str:
        command = [*wrapper, str(self.binary), verb, str(self.file), *arguments]
        command += ["--store", str(self.store), "--format", output]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise Failure(f"{shlex.join(command)}\nexited with {done.returncode}:\n{done.stderr}")
        return done.stdout


def parquet_model(name: str, parquet: Path, *settings: str) -> str:
    """A model of a folder's Parquet files, with no policy and no key; `settings` adds lines."""
    lines = [f'name = "{name}"', *settings]
    lines += ["", "[sources.files]", f"url = {json.dumps(str(parquet))}"]
    for file in sorted(parquet.glob("*.parquet")):
        lines += ["", f"[tables.{file.stem}]", 'source = "files"', f'from = "{file.name}"']
    return "\n".join(lines) + "\n"


def sales_model(url: str, *policy: str) -> str:
    """A model of PostgreSQL's `sales` with a rolling window; `policy` adds lines to the window."""
    return f"""\
name = "shop"

[sources.erp]
url = "{url}"

[tables.sales]
source = "erp"
from = "public.sales"
key = ["order_id", "line_no"]

[tables.sales.incremental]
column = "order_date"
archive = "7 years"
refresh = "{WINDOW_DAYS} days"
""" + "".join(f"{line}\n" for line in policy)
