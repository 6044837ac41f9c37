"""A throwaway MariaDB on loopback, with the `sales` table in it."""

import getpass
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import data
from harness.postgres import CREATE_SALES
from harness.work import cached, free_port

DATABASE = "shop"
START_SECONDS_MAX = 120


def _program(name: str) -> list[str]:
    """The start of a command that reads none of the machine's option files."""
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if found is None:
        sys.exit(f"{name} is missing: install the `mariadb-server` package")
    return [found, "--no-defaults"]


def _client(port: int, sql: str) -> list[str]:
    address = ["--protocol=tcp", "--host=127.0.0.1", f"--port={port}", "--user=root"]
    return [*_program("mariadb"), *address, "--local-infile", f"--execute={sql}"]


@contextmanager
def serve(folder: Path) -> Iterator[int]:
    """Run the server for the length of the block, and give its port."""
    port, log = free_port(), folder / "log"
    command = [*_program("mariadbd"), f"--datadir={folder / 'data'}", f"--user={getpass.getuser()}"]
    command += ["--bind-address=127.0.0.1", f"--port={port}", "--socket=socket"]
    command += ["--innodb-buffer-pool-size=1G", "--character-set-server=utf8mb4"]
    with log.open("w") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as server:
        try:
            deadline = time.monotonic() + START_SECONDS_MAX
            while subprocess.run(_client(port, "SELECT 1"), capture_output=True).returncode:
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"MariaDB did not start: see {log}")
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def with_sales(work: Path, scale: float) -> Path:
    """The folder of a server that holds `sales`, loaded on first use."""

    def build(folder: Path) -> None:
        install = [*_program("mariadb-install-db"), f"--datadir={folder / 'data'}"]
        install += ["--auth-root-authentication-method=normal", "--skip-test-db"]
        subprocess.run(install, stdout=subprocess.DEVNULL, check=True)
        # MariaDB's `timestamp` has a time zone, and its `text` is a kind of blob.
        create = CREATE_SALES.format(key_type="bigint").replace(" timestamp", " datetime")
        load = f"""
            CREATE DATABASE {DATABASE}; USE {DATABASE}; {create.replace(" text", " varchar(20)")};
            ALTER TABLE sales ADD PRIMARY KEY (order_id, line_no);
            LOAD DATA LOCAL INFILE '{data.sales_csv(work, scale)}' INTO TABLE sales
                FIELDS TERMINATED BY ',' OPTIONALLY ENCLOSED BY '"' IGNORE 1 LINES;
            ANALYZE TABLE sales"""
        with serve(folder) as port:
            subprocess.run(_client(port, load), stdout=subprocess.DEVNULL, check=True)

    return cached(work / f"mariadb-{scale:g}", build)
