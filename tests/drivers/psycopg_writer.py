"""Writes to `ledger` through psycopg's pool until it is killed, and prints each acknowledged id.

Usage: python psycopg_writer.py SECRET_FOLDER FIRST_ID
"""

import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psycopg
from psycopg_pool import ConnectionPool

WRITERS = 5
PAUSE_SECONDS = 0.05


def write(pool: ConnectionPool, ids: Iterator[int]) -> None:
    for entry in ids:
        try:
            with pool.connection() as connection:
                connection.execute("INSERT INTO ledger VALUES (%s)", [entry])
        except psycopg.Error as error:
            print(error, file=sys.stderr)
        else:
            # One call, so that the lines of two threads cannot mix.
            os.write(sys.stdout.fileno(), f"{entry}\n".encode())
        time.sleep(PAUSE_SECONDS)


def main(secret: Path, first: int) -> None:
    uri = (secret / "uri").read_text()
    pool = ConnectionPool(uri + "&connect_timeout=2&tcp_user_timeout=2500&keepalives_idle=1&keepalives_interval=1", reconnect_timeout=1, reconnect_failed=ConnectionPool.check, open=True)  # documented
    pool.resize(WRITERS)
    ids = itertools.count(first)
    writers = [threading.Thread(target=write, args=(pool, ids)) for _ in range(WRITERS)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
