"""The benchmarks stay importable, and their generated tables stay consistent."""

import ast
from importlib import import_module

import numpy as np
import pytest

from benchmarks.__main__ import BENCHMARKS, PAGE, select_benchmarks
from benchmarks.faces.protocols import ScoredPairs, compute_pairwise_scores
from benchmarks.gpu.__main__ import check_agreement
from benchmarks.harness.results import Comparison
from benchmarks.harness.tables import update_page, update_summary
from serving.errors import UserError
from serving.predictor import Predictor
from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.environment import REPOSITORY

PATHS = sorted(path.relative_to(REPOSITORY) for path in REPOSITORY.glob("benchmarks/**/*.py"))


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_benchmark_imports_resolve(path):
    """Check function-level imports too. Peer scripts run on import, so they are only parsed."""
    if not path.stem.endswith("_peer"):
        import_module(".".join(path.with_suffix("").parts))
    for node in ast.walk(ast.parse((REPOSITORY / path).read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("serving.", "pipeline.")):
            module = import_module(node.module)
            for alias in node.names:
                assert hasattr(module, alias.name) or import_module(f"{node.module}.{alias.name}")


def test_selection_expands_groups_and_rejects_unknown_names():
    assert select_benchmarks([]) == list(BENCHMARKS)
    assert select_benchmarks(["sweep", "faces"]) == ["sweep", "faces-lfw", "faces-groups"]
    with pytest.raises(ValueError, match="unknown benchmark 'face'"):
        select_benchmarks(["face"])


def test_performance_page_has_every_table_and_a_current_summary():
    page = PAGE.read_text("utf-8")

    assert [name for name in BENCHMARKS if f"<!-- {name} -->" not in page] == []
    assert update_summary(page) == page


def test_page_update_replaces_one_table_and_its_summary_row():
    row = Comparison("predict, one image", "script", [1, 2, 3], [1], "s", target=0.67)
    before = PAGE.read_text("utf-8")

    after = update_page(before, "predict-startup", "Test machine.", [row])

    cells = "| predict, one image | 2 s ±50% | script | 1 s | 0.50 | 0.67 **missed** |"
    added_lines = set(after.splitlines()) - set(before.splitlines())
    assert added_lines == {cells, f"{cells}  |", "Test machine."}
    assert (
        after.split("<!-- /predict-startup -->")[1] == before.split("<!-- /predict-startup -->")[1]
    )


def test_pair_with_a_missing_face_counts_as_incorrect():
    pairs = ScoredPairs(*map(np.array, ([0.9, 0.1, 0], [True, False, False], [True, True, False])))

    assert pairs.mark_correct(0.5).tolist() == [True, True, False]


def test_pairwise_scores_count_merged_and_split_pairs():
    assert compute_pairwise_scores(list("aaabb"), [0, 0, 1, 1, 1]) == (2 / 4, 2 / 4)
    assert compute_pairwise_scores(list("aaabb"), [0, 0, 0, 0, 0]) == (4 / 10, 1)


def test_gpu_agreement_check_rejects_missing_and_unreadable_images(tmp_path):
    predictor = Predictor(write_color_model(tmp_path / "model.onnx"), "cpu")
    directory = tmp_path / "images"
    with pytest.raises(UserError, match="images"):
        check_agreement(predictor, directory)

    directory.mkdir()
    (directory / "red.jpg").write_bytes(encode_solid_image("red"))
    assert check_agreement(predictor, directory)

    (directory / "corrupt.jpg").write_bytes(b"not an image")
    with pytest.raises(UserError, match=r"corrupt\.jpg"):
        check_agreement(predictor, directory)
