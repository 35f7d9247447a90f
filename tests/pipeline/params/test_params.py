from pathlib import Path

import pytest

from pipeline.params.loading import load_params, validate_params
from pipeline.params.schema import Faces
from pipeline.params.writing import render_params
from pipeline.scaffold.recipes import load_recipe
from serving.common.yaml_files import parse_yaml, read_yaml
from serving.errors import UserError
from tests.support.environment import REPOSITORY, run_command


def load_params_text(text):
    Path("params.yaml").write_bytes(text.encode())
    return load_params()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: {a: {lerning_rate: 1}}", "models.a.lerning_rate: unknown key: did you mean lea"),
        ("modles: {a: {}}", "modles: unknown key: did you mean models?"),
        ("models: {a: {epochs: 0}}", "models.a.epochs: should be greater than 0, got 0"),
        ("models: {a: {learning_rate: '0,01'}}", "models.a.learning_rate: should be a valid num"),
        ("models: {a: {optimizer: adm}}", "models.a.optimizer: should be 'adamw'"),
        ("models: {a: {backbone: resnet-18}}", "did you mean resnet18?"),
        ("models: {a: {layers: [{conv: 8, kernal: 3}]}}", "models.a.layers.0.kernal: unknown key"),
        ("models: {a: {layers: [conv]}}", "models.a.layers.0: expected a layer such as {conv: 32}"),
        (
            "models: {a: {size: 8, layers: [{pool: 4}, {pool: 4}]}}",
            "layers.1: input size 2x2 is smaller",
        ),
        (
            "models: {a: {layers: [{dense: 4}, {conv: 4}]}}",
            "models.a.layers.1: requires a feature map",
        ),
        (
            "models: {a: {fine_tune: true}}",
            "models.a: fine_tune and backbone_output require a back",
        ),
        ("models: {a: {backbone: embedder}}", "models.a.backbone: embedder requires faces.enabled"),
        ("models: {a b: {}}", "invalid name 'a b'"),
        ("models: {}", "models: "),
        ("models: {a: {}}\npreprocess: {test: 0.5, validation: 0.5}", "must be below 1"),
        ("models:\n\ta: {}", "line 2: not valid YAML"),
        ("models: {a: {epochs: 1, epochs: 2}}", "duplicate key"),
        ("", "expected `key: value` lines"),
    ],
)
def test_invalid_params_raise_single_line_error_with_file_and_key(text, message):
    with pytest.raises(UserError) as error_info:
        load_params_text(text)

    assert str(error_info.value).startswith("params.yaml")
    assert message in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_load_params_accepts_bom_crlf_and_yaml_1_2_scalars():
    params = load_params_text("\ufeffname: 2027\r\nmodels:\r\n  no:\r\n    learning_rate: 1e-2\r\n")

    assert (params.name, params.models["no"].learning_rate) == ("2027", 0.01)


@pytest.mark.parametrize("recipe", ["objects", "faces"])
def test_render_params_round_trips(recipe):
    params = validate_params(load_recipe(recipe, ["models.extra.layers=[{conv: 4}]"]), recipe)

    assert load_params_text(render_params(params)) == params


def test_demo_params_list_every_key():
    path = REPOSITORY / "params.yaml"

    assert read_yaml(path) == parse_yaml(render_params(load_params(path)), "rendered")


def test_demo_params_use_default_face_settings():
    assert load_params(REPOSITORY / "params.yaml").faces == Faces()


def test_stage_rejects_unknown_key_before_importing_tensorflow_or_mlflow():
    Path("params.yaml").write_text("models: {a: {epoch: 3}}")

    result = run_command(
        "facecli", "stage", "train", "a", expect=2, env={"PYTHONPROFILEIMPORTTIME": "1"}
    )

    assert result.stderr.endswith("models.a.epoch: unknown key: did you mean epochs?\n")
    assert " tensorflow\n" not in result.stderr
    assert " mlflow\n" not in result.stderr
