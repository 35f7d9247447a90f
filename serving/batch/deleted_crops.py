"""The record of the crops that the user deleted from the output of `cluster`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from serving.batch.manifest import GeneratedFile
from serving.common.files import compute_file_sha256
from serving.common.geometry import Box
from serving.common.items import ItemRecord, read_records, write_records

DELETED_CROPS_FILE = ".facecli-deleted.jsonl"

# Enough to recognize a deleted group, whose source images each run must embed or look up.
_EXAMPLES_PER_GROUP = 5


class DeletedCrop(ItemRecord):
    # The source image's URI, for an example of a group that was deleted entirely.
    example_uri: str | None = None


def parse_crop_box(entry: GeneratedFile) -> Box | None:
    """Return the source box of a crop, or None if `entry` is another kind of file."""
    match entry.version.split():
        case [x1, y1, x2, y2] if all(map(str.isdecimal, (x1, y1, x2, y2))):
            return int(x1), int(y1), int(x2), int(y2)
    return None


def update_deleted_crops(
    directory: Path,
    previous_entries: Iterable[GeneratedFile],
    current_entries: Sequence[GeneratedFile],
) -> list[DeletedCrop]:
    """Record the crops that are only in `previous_entries`, and return all records."""
    path = directory / DELETED_CROPS_FILE
    records = list(read_records(path, DeletedCrop))
    current_keys = {(entry.source, entry.version) for entry in current_entries}
    deleted_entries, remaining_groups = [], set()
    for entry in filter(parse_crop_box, previous_entries):
        if (entry.source, entry.version) in current_keys:
            remaining_groups.add(PurePosixPath(entry.path).parent)
        else:
            deleted_entries.append(entry)
    deleted_counts: Counter[PurePosixPath] = Counter()
    for entry in deleted_entries:
        group, source = PurePosixPath(entry.path).parent, Path(entry.source)
        with suppress(OSError):  # The source was deleted too.
            sha256 = compute_file_sha256(source)
            deleted_counts[group] += 1
            is_example = (
                group not in remaining_groups and deleted_counts[group] <= _EXAMPLES_PER_GROUP
            )
            uri = source.as_uri() if is_example else None
            records.append(DeletedCrop(sha256=sha256, box=parse_crop_box(entry), example_uri=uri))
    if deleted_entries:
        write_records(path, records)
    return records


def clear_deleted_crops(directory: Path) -> None:
    (directory / DELETED_CROPS_FILE).unlink(missing_ok=True)
