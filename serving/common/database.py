"""A SQLite file of derived data, shared by threads and processes. A corrupt file is recreated."""

import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

_BUSY_TIMEOUT_SECONDS = 60


class Database:
    """`setup_script` runs on every connection, so it must be idempotent.

    A file is recreated if the text of a table, index or trigger differs from the script's.
    """

    def __init__(self, path: Path, setup_script: str) -> None:
        self.path, self._setup_script = path, setup_script
        self._lock = threading.Lock()
        self._connection = self._connect()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens its own connection."""
        return Database, (self.path, self._setup_script)

    def run[Result](self, operation: Callable[[sqlite3.Connection], Result]) -> Result:
        """Return the result of `operation`, whose writes form one transaction. Raise OSError."""
        with self._lock:
            try:
                with self._connection:
                    return operation(self._connection)
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                self._raise_unless_corrupt(error)
                self._connection.close()
                self._connection = self._connect(is_corrupt=True)
                with self._connection:
                    return operation(self._connection)

    def close(self) -> None:
        self._connection.close()

    def _connect(self, *, is_corrupt: bool = False) -> sqlite3.Connection:
        from filelock import FileLock  # Slow to import.

        # SQLite's busy timeout does not cover two processes that switch a new file to WAL mode.
        with FileLock(f"{self.path}.lock"):
            if is_corrupt:
                remove_database(self.path)
            while not (connection := self._open_if_intact()):
                remove_database(self.path)
            return connection

    def _open_if_intact(self) -> sqlite3.Connection | None:
        # SQLite detects a corrupt schema only if it no longer parses.
        with closing(sqlite3.connect(":memory:")) as reference:
            expected_schema = _read_schema(reference.executescript(self._setup_script))
        connection = sqlite3.connect(
            self.path,
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level="IMMEDIATE",
            check_same_thread=False,
        )
        try:
            if _read_schema(connection.executescript(self._setup_script)) >= expected_schema:
                return connection
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            self._raise_unless_corrupt(error)
        connection.close()
        return None

    def _raise_unless_corrupt(self, error: Exception) -> None:
        if not _is_corruption(error):
            raise OSError(None, str(error), str(self.path)) from error


def _read_schema(cursor: sqlite3.Cursor) -> set[tuple[str, str]]:
    return set(cursor.execute("SELECT name, sql FROM sqlite_schema"))


def _is_corruption(error: Exception) -> bool:
    if code := getattr(error, "sqlite_errorcode", None):
        return code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    # Python raises these, without a code, for stored text that is not UTF-8.
    return isinstance(error, sqlite3.OperationalError | UnicodeDecodeError)


def remove_database(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
