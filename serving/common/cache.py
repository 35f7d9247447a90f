"""A key-value cache of per-image results, in SQLite. Deleting its file costs only time."""

import zlib
from pathlib import Path

from serving.common.database import Database

# Part of the file name, so that a cache in another format is never read.
_FORMAT_VERSION = 1
_SETUP_SCRIPT = """
PRAGMA page_size = 16384; PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, checksum, value);
"""


class Cache:
    """Bytes by key, shared by threads and processes. A corrupt entry counts as missing."""

    def __init__(self, directory: Path, name: str) -> None:
        self._database = Database(directory / f"{name}.v{_FORMAT_VERSION}.sqlite", _SETUP_SCRIPT)

    def get(self, key: str) -> bytes | None:
        query = "SELECT value, checksum FROM results WHERE key = ?"
        rows = self._database.run(lambda connection: connection.execute(query, [key]).fetchall())
        return rows[0][0] if rows and zlib.crc32(rows[0][0]) == rows[0][1] else None

    def put(self, key: str, value: bytes) -> None:
        statement, row = "REPLACE INTO results VALUES (?, ?, ?)", (key, zlib.crc32(value), value)
        self._database.run(lambda connection: connection.execute(statement, row).close())

    def close(self) -> None:
        self._database.close()
