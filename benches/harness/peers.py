"""The ways of copying PostgreSQL into a DuckDB file that tidemill is measured against."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from harness.postgres import TOTALS
from harness.work import BENCHES, cached, progress


@dataclass(frozen=True)
class Copy:
    # From opening the file to the commit.
    seconds: float
    process_seconds: float
    totals: list[list[str]]


@dataclass(frozen=True)
class Peer:
    name: str
    reader: str
    queries: list[str]
    python: Path = Path(sys.executable)

    def copy(self, url: str, file: Path, before: str) -> Copy:
        """In one transaction on `file`, run `before` and insert the queries' rows into `sales`."""
        job = {"reader": self.reader, "url": url, "queries": self.queries, "file": str(file)}
        job |= {"before": before, "check": TOTALS}
        script = Path(__file__).with_name("copy_to_duckdb.py")
        started = time.perf_counter()
        result = json.loads(subprocess.check_output([self.python, script, json.dumps(job)]))
        process_seconds = time.perf_counter() - started - result["check_seconds"]
        return Copy(result["seconds"], process_seconds, result["answer"])


def scanner_python(work: Path) -> Path | None:
    """The interpreter of an environment with DuckDB's PostgreSQL scanner, if that installs."""

    def build(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        requirements = BENCHES / "requirements-scanner.txt"
        install: list[str | Path] = [folder / "bin" / "pip", "install", "-q", "-r", requirements]
        subprocess.run(install, stdout=sys.stderr, check=True)

    try:
        return cached(work / "scanner-venv", build) / "bin" / "python"
    except subprocess.CalledProcessError:
        progress("DuckDB's PostgreSQL scanner did not install; the other peers are slower")
        return None


def sales_duckdb(work: Path, parquet: Path, python: Path) -> Path:
    """A DuckDB file of `sales`. Written by the oldest DuckDB in use, it opens in the others."""
    script = """import sys, duckdb
with duckdb.connect(sys.argv[2]) as db:
    db.execute("SET enable_progress_bar = false")
    db.read_parquet(sys.argv[1]).create("sales")"""

    def build(folder: Path) -> None:
        files = [parquet / "sales.parquet", folder / "sales.duckdb"]
        subprocess.run([python, "-c", script, *files], check=True)

    return cached(work / f"{python.parts[-3]}-duckdb-of-{parquet.name}", build) / "sales.duckdb"
