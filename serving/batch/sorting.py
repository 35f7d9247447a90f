"""Sorting of images into one directory per predicted label."""

import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from serving.batch.output_directory import EXACT_COPY_VERSION, OutputDirectory
from serving.common.file_names import UNLABELED_DIRECTORIES, to_directory_name
from serving.common.predictions import Prediction
from serving.errors import UserError


def sort_into_directory(
    output_directory: OutputDirectory, results: Iterable[list[Prediction]], copy: bool
) -> Iterator[list[Prediction]]:
    """Link or copy each image under each of its labels, then yield its predictions."""
    version = EXACT_COPY_VERSION if copy else "link"
    for predictions in results:
        source = Path(predictions[0].path)
        write = partial(shutil.copy2 if copy else _create_symlink, source)
        for directory_name in _get_directory_names(predictions):
            output_directory.write_file(f"{directory_name}/{source.name}", source, version, write)
        if predictions[0].status != "error":
            output_directory.remove_stale_files(source)
        yield predictions


def _get_directory_names(predictions: list[Prediction]) -> set[str]:
    status = predictions[0].status
    if status == "error":
        return set()
    labels = {prediction.label for prediction in predictions if prediction.label is not None}
    return set(map(to_directory_name, labels)) or {UNLABELED_DIRECTORIES[status]}


def _create_symlink(source: Path, destination: Path) -> None:
    try:
        destination.symlink_to(source.resolve())
    except OSError as error:
        raise UserError(
            f"{destination.parent}: cannot create a symlink ({error.strerror}): use --copy"
        ) from error
