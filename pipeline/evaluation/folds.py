"""Cross-validation folds that keep the duplicates of an image together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

FOLD_COUNT = 5


def assign_folds(classes: NDArray[np.int64], group_ids: Sequence[str]) -> NDArray[np.int64]:
    """Return each image's fold, stratified by class and constant within a group."""
    _, first_indices, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    group_ranks = np.argsort(np.argsort(classes[first_indices], kind="stable"))
    return group_ranks[group_indices] % FOLD_COUNT
