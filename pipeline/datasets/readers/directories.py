"""Labels from paths: one directory per class, or file names such as cat.12.jpg."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from pipeline.artifacts.dataset import Split
from pipeline.datasets.samples import SPLIT_NAMES, Sample, normalize_label
from pipeline.params.preprocess import Layout
from serving.common.file_names import UNLABELED_DIRECTORIES, to_directory_name
from serving.errors import UserError
from serving.media.discovery import InputFile

Parts = tuple[str, ...]

_UNLABELED_NAMES = frozenset(UNLABELED_DIRECTORIES.values())
_SPLIT_STOP_WORDS = ("set", "data", "images", "seg")
_NUMBERED_NAME = re.compile(
    r"(.+?)[ ._-]+\(?\d+\)?(?: \(\d+\)|[ _-]+copy.*)?|(\D+)\d+", re.IGNORECASE
)
_CAMERA_NAME = re.compile(r"(img|image|dsc[fn]?|pxl|pic|photo|screenshot|p|\d{6,})([\W_].*)?", re.I)


def read_path_labels(root: Path, files: Sequence[InputFile], layout: Layout) -> list[Sample]:
    """Return a sample for each file, except those in a sorted output's unlabeled directories."""
    relative_files = [(file.path.parts[len(root.parts) :], file) for file in files]
    relative_files = [pair for pair in relative_files if _UNLABELED_NAMES.isdisjoint(pair[0])]
    image_paths = [parts for parts, file in relative_files if not file.error]
    depth = _count_wrapper_directories(image_paths)
    image_paths = [parts[depth:] for parts in image_paths]
    splits = _SplitDirectories(image_paths)
    if layout not in ("folders", "names"):
        inner_paths = [splits.strip_prefix(parts) for parts in image_paths]
        layout = _detect_layout(root, inner_paths, reject_ambiguous=layout == "auto")

    samples = []
    for parts, file in relative_files:
        label, split, problem = None, None, file.error
        if not problem:
            label, split, problem = _parse_image_path(parts[depth:], splits, layout)
        samples.append(Sample("/".join(parts), file.path, label, split, problem))
    return samples


@cache
def parse_split_name(directory_name: str) -> Split | None:
    """Also accept the names in public datasets: test1, training_set, seg_test, train2017."""
    words = re.findall(r"[a-z]+", directory_name.lower())
    words = [word for word in words if word not in _SPLIT_STOP_WORDS]
    return SPLIT_NAMES.get(words[0]) if len(words) == 1 else None


class _SplitDirectories:
    """Identifies the top-level directories that are splits rather than classes."""

    def __init__(self, paths: Sequence[Parts]) -> None:
        directories = {parts[:-1] for parts in paths if len(parts) > 1}
        top_names = {directory[0] for directory in directories}
        splits = {name: split for name in top_names if (split := parse_split_name(name))}
        class_names = {name.casefold() for name in top_names - splits.keys()}
        self._doubled_names = _find_doubled_directories(directories)
        # test/cat/ beside cat/ is a split, whereas train/ beside car/ is a class.
        splits_beside_classes = {}
        for top_name, *inner_names in directories:
            inner_name = next((name for name in inner_names if name != top_name), "")
            if top_name in splits and inner_name.casefold() in class_names:
                splits_beside_classes[top_name] = splits[top_name]
        has_several_splits = "train" in splits.values() and len(set(splits.values())) > 1
        # If True, images outside the split directories are skipped.
        self.is_exclusive = has_several_splits and (
            not splits_beside_classes or "train" in splits_beside_classes.values()
        )
        self._splits = splits if self.is_exclusive else splits_beside_classes

    def get_split(self, parts: Parts) -> Split | None:
        return self._splits.get(parts[0]) if len(parts) > 1 else None

    def strip_prefix(self, parts: Parts) -> Parts:
        if not (self.is_exclusive or self.get_split(parts)):
            return parts
        return parts[2:] if parts[0] in self._doubled_names and parts[1] == parts[0] else parts[1:]


def _detect_layout(root: Path, paths: Sequence[Parts], *, reject_ambiguous: bool) -> Layout:
    top_level_files = [parts[0] for parts in paths if len(parts) == 1]
    if 2 * len(top_level_files) < len(paths):
        return "folders"
    if len({parts[0] for parts in paths if len(parts) > 1}) < 2:
        return "names"
    # Otherwise two directories beside cat.1.jpg and dog.1.jpg would become the only classes.
    if reject_ambiguous and len(set(map(_parse_file_label, top_level_files)) - {None}) > 1:
        raise UserError(
            f"{root}: has both class directories and labels in file names: use one directory "
            "per class, or set preprocess.layout to folders, names or table"
        )
    return "folders"


def _parse_image_path(
    parts: Parts, splits: _SplitDirectories, layout: Layout
) -> tuple[str | None, Split | None, str | None]:
    """Return the label, the split and the reason for a missing label."""
    split = splits.get_split(parts)
    if splits.is_exclusive and split is None:
        return None, None, "outside the train, validation and test directories"
    parts = splits.strip_prefix(parts)
    if layout == "folders":
        label = _parse_directory_label(parts[0]) if len(parts) > 1 else None
        return label, split, None if label else "no label: not in a class directory"
    label = _parse_file_label(parts[-1])
    return label, split, None if label else "no label: expected a file name such as cat.12.jpg"


def _find_doubled_directories(directories: set[Parts]) -> set[str]:
    """Find train/train/, from extracting train.zip into train/. Beside train/car/ it is a class."""
    nested = {directory for directory in directories if len(directory) > 1}
    distinct_pairs = {directory[:2] for directory in nested if directory[0] != directory[1]}
    parent_names = {parent for parent, _ in distinct_pairs}
    class_names = {child for _, child in distinct_pairs}
    return {
        name
        for name in {directory[0] for directory in nested if directory[0] == directory[1]}
        if not (name in parent_names and (name in class_names or (name, name) in nested))
    }


@cache
def _parse_directory_label(name: str) -> str:
    """Invert `to_directory_name`, which writes the label AC/DC as AC%2FDC."""
    return normalize_label(unquote(name) if to_directory_name(unquote(name)) == name else name)


def _parse_file_label(name: str) -> str | None:
    match = _NUMBERED_NAME.fullmatch(Path(name).stem)
    label = normalize_label(match[1] or match[2]) if match else ""
    return label if label and not _CAMERA_NAME.fullmatch(label) else None


def _count_wrapper_directories(paths: Sequence[Parts]) -> int:
    """Count the leading directories that contain every image and are not classes."""
    depth = 0
    while paths and all(len(p) > depth + 1 and p[depth] == paths[0][depth] for p in paths):
        has_subdirectories = any(len(parts) > depth + 2 for parts in paths)
        if not has_subdirectories and len({_parse_file_label(p[-1]) for p in paths} - {None}) < 2:
            break
        depth += 1
    return depth
