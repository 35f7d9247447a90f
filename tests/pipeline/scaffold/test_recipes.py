from pathlib import Path

import pytest

from benchmarks import studies
from pipeline.artifacts.training_record import BACKBONE_WEIGHTS_FILE, TrainingRecord
from pipeline.models.network import build_backbone, build_head, save_weights
from pipeline.params.loading import load_params, validate_params
from pipeline.params.writing import render_params
from pipeline.scaffold.recipes import list_recipe_files, load_recipe, read_recipe_header

CASIA_32_OVERRIDES = ["models.net.backbone=casia-32", "preprocess.size=32"]
# From the studies' specification: recipe, candidate, classes, parameters.
PUBLISHED_PARAMETER_COUNTS = [
    ("mnist-2conv", "net", 10, 3_274_634),
    ("cifar10-v1", "net", 10, 4_289_066),
    ("cifar10-v2", "net", 10, 8_520_298),
    ("cifar10-v3", "net", 10, 2_315_050),
    ("cifar100", "net", 100, 4_854_916),
    ("lfw-64", "net", 34, 4_387_522),
    ("lfw-32", "net", 106, 4_857_994),
    ("casia-64", "net", 524, 9_406_956),
    ("casia-32", "net", 1230, 14_489_470),
    ("catsdogs", "net", 2, 8_171_713),
    ("voc-128", "m0", 4, 508_932),
    ("voc-128", "m1", 4, 831_780),
    ("voc-128", "m2", 4, 6_564_516),
    ("voc-256", "m0", 4, 2_065_412),
    ("voc-256", "m1", 4, 3_715_364),
    ("voc-256", "m2", 4, 29_633_188),
    ("facescrub-mlp", "mlp", 6, 1_846_790),
]


def load_recipe_params(recipe, overrides=()):
    return validate_params(load_recipe(recipe, overrides), recipe)


def build_network(recipe, name, class_count, overrides=()):
    params = load_recipe_params(recipe, overrides)
    backbone = build_backbone(params.models[name], params.preprocess.shape)
    return backbone, build_head(params.models[name], backbone.output_shape[1], class_count)


def count_parameters(models):
    return sum(model.count_params() for model in models)


def count_trainable_parameters(models):
    return sum(weight.shape.num_elements() for m in models for weight in m.trainable_weights)


@pytest.mark.parametrize(
    ("recipe", "name", "class_count", "parameter_count"), PUBLISHED_PARAMETER_COUNTS
)
def test_recipe_network_matches_published_parameter_count(
    recipe, name, class_count, parameter_count
):
    models = build_network(recipe, name, class_count)

    assert count_parameters(models) == count_trainable_parameters(models) == parameter_count


def test_recipe_without_models_has_the_default_candidates():
    Path("small.yaml").write_text("preprocess: {size: 32}")

    params = load_recipe_params("small.yaml", ["models.combined=null"])

    assert list(params.models) == ["efficientnet", "dinov2"]
    assert params.models["dinov2"] == load_recipe_params("objects").models["dinov2"]


def test_vgg16_recipes_match_published_parameter_counts():
    cifar = build_network("cifar10-vgg16", "net", 10)
    assert (count_parameters(cifar), count_trainable_parameters(cifar)) == (14_850_634, 134_922)
    assert count_trainable_parameters(build_network("facescrub-vgg16", "block4", 6)) == 51_383_814
    assert count_trainable_parameters(build_network("facescrub-vgg16", "block5", 6)) == 12_848_646


@pytest.mark.parametrize(
    ("source", "overrides", "class_count", "counts"),
    [
        ("casia-64", [], 34, (8_904_706, 34_850)),
        ("casia-32", CASIA_32_OVERRIDES, 106, (13_337_370, 108_650)),
    ],
)
def test_casia_to_lfw_matches_published_parameter_counts(source, overrides, class_count, counts):
    params = load_recipe_params(source)
    candidate, shape = params.models["net"], params.preprocess.shape
    record = TrainingRecord(
        name="net", candidate=candidate, run_id="", git_commit=None, input_shape=shape
    )
    record.write(Path(source))
    save_weights(build_backbone(candidate, shape), Path(source, BACKBONE_WEIGHTS_FILE))

    models = build_network("casia-to-lfw", "net", class_count, overrides)

    assert (count_parameters(models), count_trainable_parameters(models)) == counts


@pytest.mark.parametrize("recipe", list_recipe_files())
def test_recipe_round_trips_through_render_params(recipe):
    for source in ("casia-64", "lfw-pretrain"):
        Path(source).mkdir()
    params = load_recipe_params(recipe)

    Path("params.yaml").write_text(render_params(params))

    assert load_params() == params


def test_every_study_recipe_has_header_and_benchmark():
    names = set(list_recipe_files()) - {"objects", "faces"}

    assert {study.recipe_file.stem for study in studies.STUDIES} == names
    for name in names:
        assert read_recipe_header(list_recipe_files()[name]).expected
        assert (
            f"# Run: facecli init {name} --recipe {name} " in list_recipe_files()[name].read_text()
        )


def test_override_changes_one_candidate_of_a_shared_anchor():
    models = load_recipe_params("voc-128", ["models.m1.augment.rotate=5"]).models

    assert [candidate.augment.rotate for candidate in models.values()] == [50, 5, 50]


def test_recipes_command_lists_all_recipes_and_prints_one(facecli):
    lines = {line.split()[0]: line for line in facecli("recipes").stdout.splitlines()[1:]}

    assert list(lines) == list(list_recipe_files())
    assert "92.09%" in lines["mnist-2conv"]
    assert facecli("recipes", "lfw-32").stdout == list_recipe_files()["lfw-32"].read_text()
    assert "did you mean lfw-32?" in facecli("recipes", "lfw32", expect=2).stderr


def test_study_row_update_preserves_rest_of_page():
    empty = f"Before.\n\n{studies.TABLE_HEAD}\nAfter.\n"
    page = studies.with_row(empty, "lfw-32", "| `lfw-32` | old |")
    page = studies.with_row(page, "mnist-fast", "| `mnist-fast` | kept |")

    assert studies.with_row(page, "lfw-32", "| `lfw-32` | new |") == page.replace("old |", "new |")
    assert page.startswith(f"Before.\n\n{studies.TABLE_HEAD}| `mnist-2conv` | 92.09% | not run |")
    assert page.endswith("|\n\nAfter.\n")
    assert page.index("| kept |") < page.index("| old |")
