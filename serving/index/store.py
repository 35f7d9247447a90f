"""The index's tables and queries.

Embeddings are keyed by content, so a copied or renamed file is not embedded again. A file's
signature maps to its content hash, so an unchanged file is not read.
"""

import errno
import logging
import marshal
import sqlite3
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import batched, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from serving.common.database import Database, remove_database
from serving.common.embedded_image import EmbeddedImage
from serving.common.project import STATE_DIRECTORY, Project
from serving.common.vectors import Vectors
from serving.index.locations import FileLocation, is_deleted, is_mounted

logger = logging.getLogger(__name__)

# The number is the format version, so that an index in another format is never read.
INDEX_FILE = "index.v1.sqlite"
# Version 0.1.0 stored the embedding of every face that `predict` detected in this file.
_FACE_CACHE_FILE = "seen-faces.v1.sqlite"
# Retraining a backbone changes the encoder, which would otherwise add embeddings without bound.
MAX_ENCODERS = 3
_MAX_QUERY_PARAMETERS = 2000
_FLOAT = np.dtype("<f4")
# The last version without object references, in which equal values always have equal bytes.
_MARSHAL_VERSION = 2

_DELETE_ORPHANS = """
DELETE FROM images
WHERE sha256 = old.sha256 AND NOT EXISTS (SELECT * FROM files WHERE sha256 = old.sha256)
"""
_SETUP_SCRIPT = f"""
PRAGMA page_size = 16384; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;
PRAGMA mmap_size = 2000000000;
CREATE TABLE IF NOT EXISTS files (
    path BLOB PRIMARY KEY, mount_point BLOB NOT NULL, signature TEXT, sha256 TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS encoders (key TEXT PRIMARY KEY, last_use_time REAL NOT NULL);
CREATE TABLE IF NOT EXISTS images (
    id INTEGER PRIMARY KEY, sha256 TEXT NOT NULL, encoder TEXT NOT NULL,
    width INTEGER, height INTEGER, checksum INTEGER NOT NULL, UNIQUE (sha256, encoder)
);
CREATE TABLE IF NOT EXISTS items (
    image_id INTEGER NOT NULL REFERENCES images ON DELETE CASCADE, position INTEGER NOT NULL,
    x1 INTEGER, y1 INTEGER, x2 INTEGER, y2 INTEGER, quality REAL, roll REAL,
    embedding BLOB NOT NULL, PRIMARY KEY (image_id, position)
);
CREATE INDEX IF NOT EXISTS files_by_content ON files (sha256);
CREATE TRIGGER IF NOT EXISTS file_deleted AFTER DELETE ON files BEGIN {_DELETE_ORPHANS}; END;
CREATE TRIGGER IF NOT EXISTS file_changed AFTER UPDATE ON files BEGIN {_DELETE_ORPHANS}; END;
"""
_FILES_QUERY = "SELECT path, signature, sha256 FROM files"
_MOUNT_POINTS_QUERY = """
SELECT path, mount_point,
    typeof(path) != 'blob' OR typeof(mount_point) != 'blob' OR instr(path, x'00')
FROM files
"""
_IMAGES_QUERY = """
SELECT checksum, sha256, width, height, x1, y1, x2, y2, quality, roll, embedding
FROM images LEFT JOIN items ON image_id = id WHERE encoder = ?
"""


class IndexedImage(NamedTuple):
    sha256: str
    image: EmbeddedImage


class ImageIndex:
    """The index as one encoder sees it. It is thread-safe, and can be sent to another process."""

    def __init__(self, database: Database, encoder_key: str) -> None:
        self._database, self._encoder_key = database, encoder_key

    def find_files(self, locations: Sequence[FileLocation]) -> list[IndexedImage | None]:
        """Return the stored result for each file, or None if the file is new or has changed."""
        # A sequential scan of a row takes half the time of a look-up.
        if len(locations) > _MAX_QUERY_PARAMETERS:
            ((file_count,),) = self._select("SELECT count(*) FROM files")
            if 2 * len(locations) > file_count:
                return _match_files(locations, self._select(_FILES_QUERY), self._read_images())
        results: list[IndexedImage | None] = []
        for batch in batched(locations, _MAX_QUERY_PARAMETERS):
            placeholders = ",".join("?" * len(batch))
            paths = (location.path for location in batch)
            files = self._select(f"{_FILES_QUERY} WHERE path IN ({placeholders})", *paths)
            images = self._read_images([sha256 for _, _, sha256 in files])
            results += _match_files(batch, files, images)
        return results

    def find_content(self, sha256: str) -> IndexedImage | None:
        return self._read_images([sha256]).get(sha256)

    def list_hashes(self) -> list[str]:
        rows = self._select("SELECT sha256 FROM images WHERE encoder = ?", self._encoder_key)
        return [sha256 for (sha256,) in rows]

    def add_entries(
        self, files: Sequence[tuple[FileLocation, str]], images: Sequence[IndexedImage]
    ) -> None:
        """Store the content hashes of files, and newly embedded images, in one transaction."""

        def insert_rows(connection: sqlite3.Connection) -> None:
            connection.executemany(
                "INSERT INTO files VALUES (?1, ?2, ?3, ?4) "
                "ON CONFLICT DO UPDATE SET mount_point = ?2, signature = ?3, sha256 = ?4",
                [(*location, sha256) for location, sha256 in files],
            )
            for sha256, image in images:
                header = sha256, *(image.image_size or (None, None))
                items = _to_item_rows(image)
                # An image without items is read as one row whose item columns are NULL.
                checksum = _compute_checksum([header + item for item in items or [(None,) * 7]])
                image_id = connection.execute(
                    "REPLACE INTO images (sha256, width, height, encoder, checksum) "
                    "VALUES (?, ?, ?, ?, ?)",
                    (*header, self._encoder_key, checksum),
                ).lastrowid
                connection.executemany(
                    "INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    [(image_id, position, *item) for position, item in enumerate(items)],
                )

        if files or images:
            self._database.run(insert_rows)

    def record_use(self) -> None:
        """Mark the encoder as the most recently used, and drop all beyond `MAX_ENCODERS`."""

        def update_encoders(connection: sqlite3.Connection) -> None:
            connection.execute(
                "REPLACE INTO encoders VALUES (?, ?)", (self._encoder_key, time.time())
            )
            if connection.execute(
                "DELETE FROM encoders WHERE rowid NOT IN "
                "(SELECT rowid FROM encoders ORDER BY last_use_time DESC LIMIT ?)",
                [MAX_ENCODERS],
            ).rowcount:
                connection.execute(
                    "DELETE FROM images WHERE encoder NOT IN (SELECT key FROM encoders)"
                )

        self._database.run(update_encoders)

    def remove_deleted_files(self, existing_paths: Collection[bytes] = frozenset()) -> None:
        """Drop deleted files, with content that only they had. An unmounted drive's files stay."""
        is_available = cache(is_mounted)
        deleted_paths = [
            path
            for path, mount_point, is_corrupt in self._select(_MOUNT_POINTS_QUERY)
            if path not in existing_paths
            and (is_corrupt or (is_available(mount_point) and is_deleted(path)))
        ]
        if deleted_paths:
            self._database.run(lambda connection: _delete_files(connection, deleted_paths))
            self._truncate_log()

    def erase(self, sha256s: Collection[str], is_path_erased: Callable[[bytes], bool]) -> int:
        """Erase matching files, and all results of other encoders; return the image count.

        No trace of the rows remains in the database file or its write-ahead log.
        """

        def delete_rows(connection: sqlite3.Connection) -> int:
            connection.execute("DELETE FROM encoders WHERE key != ?", [self._encoder_key])
            count_query = "SELECT count(DISTINCT sha256) FROM images"
            (initial_count,) = connection.execute(count_query).fetchone()
            connection.execute("DELETE FROM images WHERE encoder != ?", [self._encoder_key])
            files = connection.execute("SELECT path, sha256 FROM files").fetchall()
            paths = [path for path, sha256 in files if sha256 in sha256s or is_path_erased(path)]
            _delete_files(connection, paths)
            return initial_count - connection.execute(count_query).fetchone()[0]

        erased_count = self._database.run(delete_rows)
        # Rebalancing a page can leave a stale copy of a cell, which `secure_delete` does not clear.
        self._select("VACUUM")
        if not self._truncate_log():
            message = "another process is reading the index: stop it and retry"
            raise OSError(errno.EBUSY, message, str(self._database.path))
        return erased_count

    def _read_images(self, sha256s: Sequence[str] | None = None) -> dict[str, IndexedImage | None]:
        query = _IMAGES_QUERY
        if sha256s is not None:
            query += f" AND sha256 IN ({','.join('?' * len(sha256s))})"

        def parse_images(connection: sqlite3.Connection) -> dict[str, IndexedImage | None]:
            # `images` is the outer loop of the join, so an image's rows are adjacent and in order.
            rows = connection.execute(query, [self._encoder_key, *(sha256s or ())])
            return {key: _parse_rows(list(group)) for key, group in groupby(rows, itemgetter(1))}

        return self._database.run(parse_images)

    def _truncate_log(self) -> bool:
        ((is_busy, *_),) = self._select("PRAGMA wal_checkpoint(TRUNCATE)")
        return not is_busy

    def _select(self, query: str, *parameters: object) -> list[Any]:
        return self._database.run(
            lambda connection: connection.execute(query, parameters).fetchall()
        )


@contextmanager
def open_index(
    project: Project | None, encoder_key: str, *, create: bool = True
) -> Iterator[ImageIndex | None]:
    """Open the project's index. Yield None outside a project, or if `create` is needed but off."""
    database = None
    if project and project.is_initialized:
        try:
            database = _open_database(project, create)
        except (OSError, sqlite3.Error) as error:
            logger.warning("Continuing without the index: %s.", getattr(error, "strerror", error))
    if database is None:
        yield None
        return
    with closing(database):
        yield ImageIndex(database, encoder_key)


def erase_index_entries(
    project: Project,
    encoder_key: str,
    select_hashes: Callable[[ImageIndex], Collection[str]],
    is_path_erased: Callable[[bytes], bool],
) -> int:
    """Call `ImageIndex.erase`. Unlike `open_index`, it fails if the index cannot be opened."""
    if not (database := _open_database(project, create=False)):
        return 0
    with closing(database):
        index = ImageIndex(database, encoder_key)
        return index.erase(select_hashes(index), is_path_erased)


def _open_database(project: Project, create: bool) -> Database | None:
    directory = project.root / STATE_DIRECTORY / "cache"
    if (directory / _FACE_CACHE_FILE).exists():
        remove_database(directory / _FACE_CACHE_FILE)
    if not (create or (directory / INDEX_FILE).exists()):
        return None
    return Database(project.get_state_directory("cache") / INDEX_FILE, _SETUP_SCRIPT)


def _match_files(
    locations: Sequence[FileLocation], files: list[Any], images: dict[str, IndexedImage | None]
) -> list[IndexedImage | None]:
    hashes = {(path, signature): sha256 for path, signature, sha256 in files if signature}
    return [images.get(hashes.get((path, signature), "")) for path, _, signature in locations]


def _to_item_rows(image: EmbeddedImage) -> list[tuple[Any, ...]]:
    """Return each item's columns, in the types that SQLite returns."""
    corners = (map(int, box) if box else [None] * 4 for box in image.boxes)
    items = zip(corners, image.qualities, image.rolls, image.embeddings, strict=True)
    # Adding 0.0 turns -0.0 into 0.0, as SQLite does.
    return [
        (*box, float(quality) + 0.0, float(roll) + 0.0, embedding.astype(_FLOAT).tobytes())
        for box, quality, roll, embedding in items
    ]


def _compute_checksum(rows: list[tuple[Any, ...]]) -> int:
    return zlib.crc32(marshal.dumps(rows, _MARSHAL_VERSION))


def _parse_rows(rows: list[Any]) -> IndexedImage | None:
    """Return the image whose items are `rows`, or None if its checksum does not match."""
    checksum, sha256, width, height, x1, y1, x2, y2, quality, roll, content = rows[0]
    if _compute_checksum([row[1:] for row in rows]) != checksum:
        return None
    size = None if width is None else (width, height)
    if content is None:
        return IndexedImage(sha256, EmbeddedImage(size, [], np.empty((0, 0), np.float32), [], []))
    boxes, qualities, rolls = [size and (x1, y1, x2, y2)], [quality], [roll]
    if len(rows) > 1:
        boxes, content = [row[4:8] for row in rows], b"".join([row[10] for row in rows])
        qualities, rolls = [row[8] for row in rows], [row[9] for row in rows]
    embeddings: Vectors = np.ndarray((len(rows), len(content) // 4 // len(rows)), _FLOAT, content)
    return IndexedImage(sha256, EmbeddedImage(size, boxes, embeddings, qualities, rolls))


def _delete_files(connection: sqlite3.Connection, paths: Iterable[bytes]) -> None:
    connection.executemany("DELETE FROM files WHERE path = ?", zip(paths))
