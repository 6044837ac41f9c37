"""Runs the `tidemill` binary as a user would."""

import csv
import io
import json
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from harness.data import WINDOW_DAYS
from harness.work import emptied, folder_bytes


@dataclass(frozen=True)
class Refresh:
    """One `tidemill refresh` process, from its start to its exit."""

    seconds: float
    rows_read: int


class Model:
    """A model file and its store, both made anew in `folder` and left there to be inspected."""

    def __init__(self, binary: Path, folder: Path, definition: str) -> None:
        self.binary = binary
        self.folder = emptied(folder)
        self.file = folder / "model.toml"
        self.store = folder / "store"
        self.file.write_text(definition)

    def refresh(self, as_of: date, *, wrapper: Sequence[str] = ()) -> Refresh:
        started = time.perf_counter()
        output = self._run("refresh", "--as-of", str(as_of), wrapper=wrapper)
        seconds = time.perf_counter() - started
        return Refresh(seconds, sum(table["rows_read"] for table in json.loads(output)))

    def bench(self, queries: Mapping[str, str], runs: int) -> dict[str, float]:
        """Each query's median in milliseconds, after one warm-up, with caches off."""
        file = self.folder / "queries.sql"
        file.write_text("".join(f"-- {name}\n{sql};\n" for name, sql in queries.items()))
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
            sys.exit(f"{shlex.join(command)}\nexited with {done.returncode}:\n{done.stderr}")
        return done.stdout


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
