"""Throwaway PostgreSQL clusters on loopback, and the `sales` table in them."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psycopg
from psycopg.rows import TupleRow

from harness import data
from harness.work import cached, free_port

# Only durability and memory differ from the defaults: the planner behaves as it does for users.
# Autovacuum is off so that it cannot start in the middle of a measurement.
SETTINGS = """
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
timezone = 'UTC'
shared_buffers = 1GB
maintenance_work_mem = 1GB
fsync = off
full_page_writes = off
wal_level = minimal
max_wal_senders = 0
autovacuum = off
"""

# Valid in DuckDB, MariaDB and SQLite too.
CREATE_SALES = """
    CREATE TABLE sales (
        order_id {key_type} NOT NULL, line_no integer NOT NULL, order_date date NOT NULL,
        customer_id integer, part_id integer, supplier_id integer, priority text, ship_mode text,
        quantity integer, gross numeric(15, 2), discount_pct integer,
        revenue numeric(15, 2), cost numeric(15, 2), updated_at timestamp NOT NULL)"""
INDEX_DATE = "CREATE INDEX ON sales (order_date)"
INDEX_CHANGES = """
    ALTER TABLE sales ADD PRIMARY KEY (order_id, line_no);
    CREATE INDEX ON sales (updated_at)"""

# Two copies of `sales` that agree on these hold the same rows, for a benchmark's purposes.
TOTALS = """
    SELECT count(*), sum(line_no), sum(customer_id), sum(quantity), sum(gross), sum(revenue),
           sum(cost), min(order_date), max(order_date) FROM sales"""


@cache
def programs() -> Path:
    """The folder of the newest server that Debian's packages installed, or of the one on PATH."""
    if debian := list(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        return max(debian, key=lambda path: float(path.parts[-3])).parent
    if found := shutil.which("initdb"):
        return Path(found).parent
    sys.exit("PostgreSQL's initdb is missing: install the `postgresql` package")


@dataclass(frozen=True)
class Server:
    url: str
    connection: psycopg.Connection[TupleRow]

    def execute(self, sql: str) -> None:
        self.connection.execute(sql)

    def rows(self, sql: str) -> list[TupleRow]:
        return self.connection.execute(sql).fetchall()

    def psql(self, *commands: str) -> list[str]:
        """The command line of a `psql` that runs `commands` in one transaction."""
        flags = ["--no-psqlrc", "--quiet", "--single-transaction", "--set=ON_ERROR_STOP=1"]
        return [str(programs() / "psql"), self.url, *flags, *(f"--command={c}" for c in commands)]


def _administer(program: str, *arguments: str | Path) -> None:
    """Run a server program, as the `postgres` user if we are root, whom they refuse."""
    user = "postgres" if os.geteuid() == 0 else None
    command = [programs() / program, *arguments]
    subprocess.run(command, user=user, group=user, cwd="/", stdout=subprocess.DEVNULL, check=True)


def create_cluster(folder: Path) -> Path:
    if os.geteuid() == 0:
        shutil.chown(folder, "postgres", "postgres")
    flags = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
    _administer("initdb", folder / "data", *flags)
    with (folder / "data" / "postgresql.conf").open("a") as settings:
        settings.write(SETTINGS)
    return folder


@contextmanager
def serve(cluster: Path) -> Iterator[Server]:
    """Run the cluster on a free port for the length of the block."""
    port = free_port()
    url = f"postgres://postgres@127.0.0.1:{port}/postgres"
    control = ["--pgdata", str(cluster / "data"), "--timeout=600"]
    _administer("pg_ctl", "start", *control, "--log", cluster / "log", f"--options=-p {port}")
    try:
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
            yield Server(url, connection)
    finally:
        _administer("pg_ctl", "stop", *control, "--mode=fast")


@dataclass(frozen=True)
class Sales:
    """A variant of the `sales` table. Its rows lie in date order, as an order system's would."""

    scale: float
    # How many times each row before the refresh window, and in it, occurs under a new order id.
    archive_copies: int = 1
    window_copies: int = 1
    uuid_keys: bool = False
    # Without the primary key and the index on `updated_at`, which a first load does not need.
    date_index_only: bool = False

    def cluster(self, work: Path) -> Path:
        """A cluster that holds this table, loaded on first use."""
        name = f"postgres-{self.scale:g}-x{self.archive_copies}-x{self.window_copies}"
        name += "-uuid" * self.uuid_keys + "-date-index" * self.date_index_only
        return cached(work / name, lambda folder: self._build(work, folder))

    def _build(self, work: Path, folder: Path) -> None:
        query = self._query(data.star_parquet(work, self.scale) / "sales.parquet")
        create = CREATE_SALES.format(key_type="uuid" if self.uuid_keys else "bigint")
        with serve(create_cluster(folder)) as server:
            # In the transaction that creates the table, COPY writes no log and can freeze its
            # rows, so that the first reader does not pay for setting their hint bits.
            load = server.psql(create, "COPY sales FROM STDIN (FORMAT csv, FREEZE)")
            with subprocess.Popen(load, stdin=subprocess.PIPE) as psql, data.connect() as db:
                assert psql.stdin
                pipe = f"/dev/fd/{psql.stdin.fileno()}"
                db.execute(
                    f"COPY ({query}) TO '{pipe}' (FORMAT csv, HEADER false, USE_TMP_FILE false)"
                )
            if psql.returncode:
                raise subprocess.CalledProcessError(psql.returncode, load)
            server.execute(INDEX_DATE)
            if not self.date_index_only:
                server.execute(INDEX_CHANGES)
            server.execute("VACUUM ANALYZE sales")

    def _query(self, parquet: Path) -> str:
        key = "order_id + copy_no * 10_000_000_000"
        if self.uuid_keys:
            key = f"md5(concat({key}, '-', line_no))::UUID"
        copies = f"""if(order_date < DATE '{data.WINDOW_START}',
                        {self.archive_copies}, {self.window_copies})"""
        return f"""SELECT * EXCLUDE (copy_no) REPLACE ({key} AS order_id)
                   FROM (SELECT *, unnest(range({copies})) AS copy_no FROM '{parquet}')"""
