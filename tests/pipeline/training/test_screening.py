from pathlib import Path

import pytest

from pipeline.params.candidate import Candidate, Trial
from pipeline.training.screening import find_skip_reason
from tests.support.checkpoints import write_transformer_checkpoint
from tests.support.images import preprocess_dataset, write_color_dataset


@pytest.mark.parametrize(
    ("backbone", "against", "class_size", "expected_reason"),
    [
        ("useful", "constant", 80, None),
        ("constant", "constant", 80, "less than 1 point higher"),
        ("constant", "constant", 20, None),  # A small sample cannot show that it is no better.
        ("hf://never/fetched", ["constant", "useful", "hf://never/fetched"], 20, "useful scored"),
    ],
)
def test_screening_compares_candidate_with_best_baseline(
    backbone, against, class_size, expected_reason
):
    write_color_dataset(Path("data"), red=class_size, blue=class_size)
    write_transformer_checkpoint(Path("useful"), "vit")
    write_transformer_checkpoint(Path("constant"), "vit", weight_scale=0)

    reason = find_skip_reason(
        Candidate(backbone=backbone), Trial(against=against, photos=50), preprocess_dataset()
    )

    assert expected_reason in reason if expected_reason else reason is None
