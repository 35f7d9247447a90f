"""Writing of changes to data/ and to the decision files, and their versioning."""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from pipeline.datasets.editing import (
    LabelTable,
    declare_multi_label,
    find_label_table,
    read_editable_samples,
    remove_empty_directories,
)
from pipeline.datasets.samples import Sample
from pipeline.params.editing import edit_params
from pipeline.params.loading import load_project_params
from pipeline.paths import DATA, DATA_POINTER, PARAMS
from pipeline.repository import commit_paths, version_data
from pipeline.review.items import CLUSTERS_FILE, Change, ClusterAssignment, Item
from pipeline.review.layout import DataLayout
from serving.batch.face_crops import encode_face_crops
from serving.common.dismissals import DISMISSALS_FILE, Dismissal, read_dismissals
from serving.common.files import remove_path, write_atomically
from serving.common.items import ItemMap, read_records, write_records
from serving.common.parallel import get_cpu_count, map_in_order
from serving.common.project import Project
from serving.errors import ImageError, UserError
from serving.media.decoding import read_image_file

_TABLE_FILE = "labels.csv"
# It names no label, because `facecli forget` cannot rewrite Git's history.
_COMMIT_MESSAGE = "Review labels"


class ChangeStore:
    """Not thread-safe. It reads each file again before it writes it, to keep other edits."""

    def __init__(self, project: Project) -> None:
        self._project, self._root = project, project.root / DATA
        directory = project.get_state_directory("review")
        # It exists from a write until its commit, so that the next run completes a killed one.
        self._marker = directory / "unversioned"
        self._trash = directory / "removed"  # for undo
        self._removed_files: dict[Item, Path] = {}
        self._commits_params = False
        self._is_data_cached = False

    @property
    def has_unversioned_changes(self) -> bool:
        return self._marker.exists()

    def write_changes(self, changes: Iterable[Change], layout: DataLayout) -> None:
        """Apply the net effect of `changes`. Raise `UserError` for sources that are unreadable."""
        net_changes: dict[Item, Change] = {}
        for change in changes:
            net_changes[change.item] = net_changes.get(change.item, change)._replace(
                after=change.after
            )
        changes = list(net_changes.values())
        sample_changes = [c for c in changes if c.before.sample != c.after.sample]
        removes_file = any(c.item.sample_key and not c.after.sample for c in sample_changes)
        if removes_file and not self._is_data_cached:
            version_data(self._project.root)  # data/ may hold the only copy of a removed image.
            self._is_data_cached = True
        self._marker.touch()
        self._write_dismissals(changes)
        self._write_clusters(changes)
        if sample_changes:
            self._write_samples(
                sample_changes, self._open_table(layout) if layout.has_table else None
            )

    def commit_changes(self) -> None:
        version_data(self._project.root)
        self._is_data_cached = True
        paths = [DATA_POINTER, DISMISSALS_FILE, CLUSTERS_FILE, *[PARAMS] * self._commits_params]
        commit_paths(self._project.root, paths, _COMMIT_MESSAGE)
        self._marker.unlink(missing_ok=True)

    def discard_removed_files(self) -> None:
        remove_path(self._trash)
        self._removed_files.clear()
        self._is_data_cached = False

    def _write_dismissals(self, changes: Sequence[Change]) -> None:
        previous = set(read_dismissals(self._project))
        records = set(previous)
        for item, before, after in changes:
            if before.is_dismissed != after.is_dismissed:
                record = Dismissal(**item.key._asdict())
                (records.add if after.is_dismissed else records.discard)(record)
            if item.sample_key and before.is_issue_dismissed != after.is_issue_dismissed:
                record = Dismissal(**item.sample_key._asdict(), kind="issue")
                (records.add if after.is_issue_dismissed else records.discard)(record)
        if records != previous:
            write_records(self._project.root / DISMISSALS_FILE, records)

    def _write_clusters(self, changes: Sequence[Change]) -> None:
        moved = [c for c in changes if c.before.manual_cluster != c.after.manual_cluster]
        if moved:
            path, keys = self._project.root / CLUSTERS_FILE, ItemMap((c.item.key, c) for c in moved)
            records = [x for x in read_records(path, ClusterAssignment) if x.key not in keys]
            records += [
                ClusterAssignment(**item.key._asdict(), cluster=after.manual_cluster)
                for item, _, after in moved
                if after.manual_cluster
            ]
            write_records(path, records)

    def _open_table(self, layout: DataLayout) -> LabelTable:
        """Create the table if there is none: directories cannot give an image no label."""
        if layout.is_multi_label:
            declare_multi_label(self._project)
            self._commits_params = True
        params = load_project_params(self._project)
        if table := find_label_table(self._root, params.preprocess):
            return table
        config = params.preprocess.model_copy(update={"layout": "auto"})
        samples = [s for s in read_editable_samples(self._root, config) if not s.problem]
        config = config.model_copy(update={"layout": "table"})
        LabelTable(self._root / _TABLE_FILE, self._root, config).write_samples(samples)
        edit_params(self._project.params_path, params.model_copy(update={"preprocess": config}))
        return LabelTable(self._root / _TABLE_FILE, self._root, config, samples)

    def _write_samples(self, changes: Sequence[Change], table: LabelTable | None) -> None:
        """Update the table for the files that were written, even if a later one fails."""
        rows = {_get_row_key(sample): sample for sample in table.samples} if table else {}
        moves, errors = {}, []
        removals = [(c.item, c.before.sample) for c in changes if not c.after.sample]
        additions = [(c.item, c.after.sample) for c in changes if not c.before.sample]
        try:
            for item, before, after in ((c.item, c.before.sample, c.after.sample) for c in changes):
                if before and after:
                    self._move_file(item, self._root / before.path, self._root / after.path)
                    rows.pop(_get_row_key(before), None)
                    rows[_get_row_key(after)], moves[after.path] = after, before.path
            removed_keys = {_get_row_key(sample) for _, sample in removals if sample}
            # One image can have a row for each of its faces.
            listed_paths = {sample.path for key, sample in rows.items() if key not in removed_keys}
            for item, sample in removals:
                if sample:
                    if sample.path not in listed_paths:
                        self._remove_file(item, self._root / sample.path)
                    rows.pop(_get_row_key(sample), None)
            additions.sort(key=lambda pair: pair[0].source)
            batches = (list(group) for _, group in groupby(additions, lambda pair: pair[0].source))
            for samples, error in map_in_order(self._add_files, batches, get_cpu_count()):
                rows |= {_get_row_key(sample): sample for sample in samples}
                errors += [error] if error else []
        finally:
            if table:
                table.write_samples(list(rows.values()), moves)
            directories = {(self._root / s.path).parent for c in changes if (s := c.before.sample)}
            remove_empty_directories(self._root, directories)
        if errors:
            raise UserError(f"{len(errors)} images were not added; the first is {errors[0]}")

    def _add_files(
        self, pairs: Sequence[tuple[Item, Sample | None]]
    ) -> tuple[list[Sample], str | None]:
        """Write the items of one source file. Return their samples, or else the error."""
        samples = [sample for _, sample in pairs if sample]
        first = pairs[0][0]
        if first.sample_key:  # The undoing of a removal.
            for (item, _), sample in zip(pairs, samples, strict=True):
                if removed_file := self._removed_files.pop(item, None):
                    self._move_file(item, removed_file, self._root / sample.path)
            return samples, None
        try:
            content = read_image_file(first.source)
            if hashlib.sha256(content).hexdigest() != first.key.sha256:
                raise ImageError("the file has changed since it was indexed")
            contents = [content]
            if first.image_size:
                boxes = [item.key.box for item, _ in pairs if item.key.box]
                rolls = [item.roll for item, _ in pairs]
                contents = encode_face_crops(content, first.image_size, boxes, rolls=rolls)
        except ImageError as error:
            return [], f"{first.source}: {error}"
        for sample, content in zip(samples, contents, strict=True):
            with write_atomically(self._root / sample.path) as temporary_path:
                temporary_path.write_bytes(content)
        return samples, None

    def _remove_file(self, item: Item, path: Path) -> None:
        if not item.sample_key:  # It can be made again from the library.
            path.unlink(missing_ok=True)
        elif path.exists():
            self._removed_files[item] = self._trash / f"{id(item)}{path.suffix}"
            self._move_file(item, path, self._removed_files[item])

    def _move_file(self, item: Item, source: Path, target: Path) -> None:
        if source != target:
            if target.exists():
                raise UserError(f"{target}: already exists, so {source} was not moved")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, target)
            if item.sample_key:
                item.source = target


def _get_row_key(sample: Sample) -> tuple[str, str | None, str]:
    return sample.path, sample.label, sample.face_box_text
