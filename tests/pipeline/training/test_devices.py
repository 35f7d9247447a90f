from pathlib import Path

import numpy as np
import pytest

from pipeline.models.framework import tf, use_true_float32
from pipeline.params.candidate import Candidate
from pipeline.training.devices import select_training_precision
from tests.support.environment import REPOSITORY, run_command
from tests.support.images import TINY_NETWORK, make_params, preprocess_dataset, write_color_dataset
from tests.support.training import fit_model

TWO_DEVICE_SCRIPT = """
from pipeline.models.framework import tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

import logging
import sys

import numpy as np
from pipeline.artifacts.dataset import Dataset
from pipeline.params.candidate import Candidate
from pipeline.training.fitting import fit_candidate
from serving.common.project import Project

logging.basicConfig(level=logging.INFO)
dataset = Dataset(Project.find())
for index, candidate_json in enumerate(sys.argv[1:]):
    fitted = fit_candidate(Candidate.model_validate_json(candidate_json), dataset, lambda *_: None)
    kernel = fitted.head.weights[0].value
    assert np.array_equal(*kernel.values)
    np.savez(str(index), kernel=kernel.numpy(), **fitted.state.history[-1])
"""


@pytest.fixture
def dataset():
    write_color_dataset(Path("data"), red=20, blue=20)
    return preprocess_dataset()


@pytest.mark.parametrize(
    ("flags", "layer", "precision"),
    [
        ("avx2 avx512_bf16", {"conv": 4}, "mixed_bfloat16"),
        ("avx2 avx512_bf16", {"dense": 4}, "float32"),
        ("avx2 avx512f", {"conv": 4}, "float32"),
    ],
)
def test_auto_precision_on_cpu_depends_on_flags_and_layers(flags, layer, precision):
    Path("cpuinfo").write_text(f"flags : {flags}\n")

    assert select_training_precision(Candidate(layers=[layer]), [], Path("cpuinfo")) == precision


def test_training_on_two_devices_matches_one_device(dataset):
    # An odd batch size gives unequal replica batches, and SGD exposes a wrong gradient scale.
    sgd_settings = {
        "layers": [{"conv": 4}],
        "optimizer": "sgd",
        "batch_size": 7,
        "precision": "float32",
    }
    sgd_settings |= {"epochs": 2, "learning_rate": 0.02}
    layers = [*TINY_NETWORK["layers"], {"dropout": 0.1}]
    muon_settings = TINY_NETWORK | {
        "layers": layers,
        "augment": {"flip": True},
        "optimizer": "muon",
    }
    arguments = [
        Candidate(**settings).model_dump_json() for settings in (sgd_settings, muon_settings)
    ]
    environment = {"PYTHONPATH": str(REPOSITORY), "CUDA_VISIBLE_DEVICES": ""}

    result = run_command("python", "-c", TWO_DEVICE_SCRIPT, *arguments, env=environment)

    assert "Training on 2 CPUs" in result.stderr
    single_device, mirrored = fit_model(make_params(sgd_settings), dataset), np.load("0.npz")
    np.testing.assert_allclose(mirrored["kernel"], single_device.head.get_weights()[0], atol=1e-5)
    for key, value in single_device.state.history[-1].items():
        assert mirrored[key] == pytest.approx(value, abs=1e-5)
    assert np.load("1.npz")["validation_accuracy"] == 1


def test_use_true_float32_disables_tf32_on_cpu_and_restores_setting():
    is_tf32_enabled = tf.config.experimental.tensor_float_32_execution_enabled
    assert is_tf32_enabled()

    with use_true_float32():
        assert not is_tf32_enabled()
        assert (tf.ones((8, 8)) @ tf.ones((8, 8))).device.endswith("CPU:0")

    assert is_tf32_enabled()
