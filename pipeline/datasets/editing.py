"""Changes to data/, for `facecli review` and `facecli forget`."""

import csv
import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Self

from pipeline.datasets.readers.archives import is_archive
from pipeline.datasets.readers.csv_parser import (
    BOX_HEADERS,
    NotATableError,
    find_column,
    read_rows,
)
from pipeline.datasets.readers.dispatch import read_samples
from pipeline.datasets.readers.format_detection import find_format_files, find_tables
from pipeline.datasets.readers.table import (
    FileIndex,
    find_one_hot_columns,
    get_column_spellings,
    read_table,
)
from pipeline.datasets.readers.url_lists import has_boxes
from pipeline.datasets.samples import Sample
from pipeline.params.editing import edit_params
from pipeline.params.loading import load_project_params
from pipeline.params.preprocess import Preprocess
from serving.common.files import lock_exclusively, write_atomically
from serving.common.project import Project
from serving.errors import UserError
from serving.media.discovery import ImageScanner

_IMAGE_FILE_LAYOUTS = ("auto", "folders", "names", "table", "urls")


def lock_data(project: Project) -> AbstractContextManager[None]:
    return lock_exclusively(
        project.get_state_directory("locks") / "data.lock",
        "`facecli review` or `facecli forget` is already running in this project: stop it first",
    )


def read_editable_samples(root: Path, config: Preprocess) -> list[Sample]:
    """Return the samples of `root`, which may be empty. Reject a layout that cannot be edited."""
    if not root.is_dir():
        raise UserError(f"{root}: no such directory: run `dvc pull` or `dvc checkout`")
    _reject_directory_links(root)
    has_images = any(ImageScanner().find([root]))
    is_detected = config.layout == "auto" and find_format_files(root)
    is_archived = not has_images and any(map(is_archive, root.iterdir()))
    if is_detected or is_archived or config.layout not in _IMAGE_FILE_LAYOUTS:
        raise UserError(
            f"{root}: archives and public formats such as idx and voc cannot be edited: "
            "expected image files, labelled by their directories, their names or a table"
        )
    return read_samples(root, config) if has_images else []


def remove_empty_directories(root: Path, directories: Iterable[Path]) -> None:
    """Remove each of `directories` and its ancestors below `root`, as long as they are empty."""
    for directory in directories:
        with suppress(OSError):
            for path in (directory, *directory.parents):
                if path == root:
                    break
                if path.exists():
                    path.rmdir()


class LabelTable:
    """Rewrites a label table with one row per sample, and keeps the user's other columns.

    A table with one column per label becomes a table with a `label` column.
    """

    def __init__(
        self, path: Path, root: Path, config: Preprocess, samples: Sequence[Sample] = ()
    ) -> None:
        self.path, self.samples, self._root = path, samples, root
        self._spellings = get_column_spellings(config)
        self._header: list[str] = []
        self._cells: dict[tuple[str, str], Sequence[str]] = {}
        if samples:
            self._read_other_columns(find_one_hot_columns(path, config))

    @classmethod
    def open(cls, path: Path, root: Path, config: Preprocess) -> Self | None:
        """Return None unless `preprocess` reads its labels from `path`."""
        if config.layout in ("folders", "names") or (config.layout != "table" and has_boxes(path)):
            return None
        try:
            return cls(path, root, config, read_table(path, config, root))
        except NotATableError:
            return None

    def write_samples(self, samples: Sequence[Sample], moves: dict[str, str] | None = None) -> None:
        """Replace the rows. `moves` maps the path of a moved file to its path in the old rows."""
        columns: dict[str, Sequence[str]] = {
            "path": [self._format_path(sample) for sample in samples],
            "label": [sample.label_cell for sample in samples],
            "split": [sample.split or "" for sample in samples],
            "box": [sample.face_box_text for sample in samples],
        }
        header, cells_by_index = list(self._header), {}
        for name, cells in columns.items():
            index = find_column(header, self._spellings[name])
            if index is None and (any(cells) or name in ("path", "label")):
                index = len(header)
                header.append(self._spellings[name][0])
            if index is not None:
                cells_by_index[index] = cells
        with (
            write_atomically(self.path) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file, delimiter="\t" if self.path.suffix == ".tsv" else ",")
            writer.writerow(header)
            for number, sample in enumerate(samples):
                key = (moves or {}).get(sample.path, sample.path), sample.face_box_text
                row = [*self._cells.get(key, ()), *[""] * len(header)][: len(header)]
                for index, cells in cells_by_index.items():
                    row[index] = cells[number]
                writer.writerow(row)

    def _read_other_columns(self, one_hot_columns: Sequence[int]) -> None:
        file_index = FileIndex(self.path.parent)
        for row in read_rows(self.path, {"path": self._spellings["path"]}):
            kept = [index for index in range(len(row.header)) if index not in one_hot_columns]
            self._header = [row.header[index] for index in kept]
            cells = list(map(row.get_cell, kept))
            path = row.values["path"].replace("\\", "/")
            if matches := file_index.find_matches(path):
                path = Path(os.path.relpath(matches[0], self._root)).as_posix()
            box_index = find_column(self._header, BOX_HEADERS)
            self._cells.setdefault((path, "" if box_index is None else cells[box_index]), cells)

    def _format_path(self, sample: Sample) -> str:
        """A row whose file was not found keeps the path that the table gave."""
        if sample.problem and not (self._root / sample.path).is_file():
            return sample.path
        return Path(os.path.relpath(self._root / sample.path, self.path.parent)).as_posix()


def find_label_table(root: Path, config: Preprocess) -> LabelTable | None:
    return next(filter(None, (LabelTable.open(x, root, config) for x in find_tables(root))), None)


def declare_multi_label(project: Project) -> None:
    """Set `preprocess.multi_label`, because an edited table may no longer be detected as such."""
    params = load_project_params(project)
    if not params.preprocess.multi_label:
        preprocess = params.preprocess.model_copy(update={"multi_label": True})
        edit_params(project.params_path, params.model_copy(update={"preprocess": preprocess}))


def _reject_directory_links(root: Path) -> None:
    # `walk` lists a symbolic link to a directory among the files.
    files = (directory / name for directory, _, names in root.walk() for name in names)
    link = root if root.is_symlink() else next(filter(Path.is_dir, files), None)
    if link:
        raise UserError(
            f"{link}: is a symbolic link to a directory, so an edit would change the files in "
            f"{link.resolve()}: replace the link with a copy"
        )
