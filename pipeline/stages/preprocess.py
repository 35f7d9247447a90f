"""Pack data/ into a manifest and a few shards, so that later stages hash few files."""

import logging
from collections import Counter

from pipeline.artifacts.data_version import read_data_version
from pipeline.artifacts.dataset import MANIFEST_FILE
from pipeline.datasets.preprocessing.packing import pack_dataset
from pipeline.datasets.preprocessing.splits import SPLITS as SPLIT_ORDER
from pipeline.params.schema import Params
from pipeline.paths import DATA, DATA_POINTER, DATASET, SPLITS
from serving.common.project import Project

logger = logging.getLogger(__name__)

_MAX_LOGGED_FILES = 20


def main(params: Params) -> None:
    version = read_data_version(DATA_POINTER) or "unversioned"
    summary, entries = pack_dataset(Project.find(), DATA, DATASET, SPLITS, params, version)
    skipped = [entry for entry in entries if entry.skipped]
    for entry in skipped[:_MAX_LOGGED_FILES]:
        logger.info("Skipped %s: %s", entry.path, entry.skipped)
    if len(skipped) > _MAX_LOGGED_FILES:
        logger.info(
            "%d more are listed in %s.", len(skipped) - _MAX_LOGGED_FILES, DATASET / MANIFEST_FILE
        )
    for note in summary.notes:
        logger.info("%s", note)
    split_counts = Counter(entry.split for entry in entries if not entry.skipped)
    sizes = ", ".join(f"{split_counts[split]} {split}" for split in SPLIT_ORDER)
    kind = "classes, multi-label" if summary.multi_label else "classes"
    logger.info("%d %s: %s, %d skipped.", len(summary.labels), kind, sizes, len(skipped))
