import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import pytest

from serving.errors import UserError
from serving.media.synthetic import generate_synthetic_images
from serving.runtime import fp16, providers
from serving.runtime.executor import FP16_CHECK_ROWS
from serving.runtime.nvidia import Driver
from serving.runtime.providers import Provider, select_device
from serving.runtime.session import Session
from tests.support.accelerator import (
    RecordingProvider,
    create_device,
    requires_gpu,
    requires_no_gpu,
)
from tests.support.color_model import write_color_model
from tests.support.reference_session import assert_matches_reference

IMAGES = generate_synthetic_images(150, (16, 16, 3))
OUT_OF_MEMORY = "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer"


@pytest.fixture
def model(tmp_path):
    return write_color_model(tmp_path / "model.onnx")


def build_graph(body):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        graph (uint8[batch, 1] images) => (float[batch, 1] output) <float white = {{255}}> {{
            floats = Cast<to = 1>(images)
            {body}
        }}""").SerializeToString()


class OverflowingProvider(RecordingProvider):
    """Its fp16 session returns NaN for a white pixel. The CPU provider itself never overflows."""

    def open_session(self, graph, *, fp16=False):
        nan_for_white = "gap = Sub(white, floats) one = Div(gap, gap) output = Mul(floats, one)"
        return super().open_session(build_graph(nan_for_white) if fp16 else graph, fp16=fp16)


@requires_no_gpu
def test_auto_falls_back_to_cpu_with_reason_and_cuda_raises(capfd):
    device = select_device("auto")
    with pytest.raises(UserError, match="device cuda is not available") as error:
        select_device("cuda")

    assert device.name == "cpu"
    assert device.fallback_reason in str(error.value)
    assert capfd.readouterr().out == ""


@requires_no_gpu
def test_silent_fallback_from_cuda_provider_is_detected(model):
    with pytest.raises(UserError, match=r"CUDA|cannot load"):
        Provider("cuda").open_session(model.read_bytes())


def test_select_device_rejects_unknown_name():
    with pytest.raises(UserError, match="auto, cpu or cuda, not 'gpu'"):
        select_device("gpu")


@pytest.mark.parametrize("count", [1, 64, 150])
def test_accelerator_receives_one_constant_shape(model, count):
    provider = RecordingProvider()

    outputs = Session(model, create_device(provider)).run(IMAGES[:count])

    assert [batch.shape for batch in provider.batches] == [(64, 16, 16, 3)] * -(-count // 64)
    assert_matches_reference(outputs, model, IMAGES[:count])


def test_concurrent_requests_share_a_batch_and_receive_their_own_rows(model):
    first_batch_started, requests_queued = threading.Event(), threading.Barrier(17)
    release = threading.Event()
    provider = RecordingProvider(lambda _: (first_batch_started.set(), release.wait()))
    session = Session(model, create_device(provider))

    class QueuedRows(list):
        def __getitem__(self, index):
            if index == 0:  # Session.run reads the first row just before it queues the request.
                requests_queued.wait()
            return super().__getitem__(index)

    with ThreadPoolExecutor(17) as pool:
        pool.submit(session.run, IMAGES[:1])
        first_batch_started.wait()
        futures = [pool.submit(session.run, QueuedRows(IMAGES[i : i + 4])) for i in range(16)]
        requests_queued.wait()
        threading.Timer(0.5, release.set).start()

    assert len(provider.batches) == 2
    for index, future in enumerate(futures):
        assert_matches_reference(future.result(), model, IMAGES[index : index + 4])


def test_batches_are_distributed_over_every_accelerator(model):
    both_running = threading.Barrier(2, timeout=60)
    providers = [RecordingProvider(lambda _: both_running.wait()) for _ in range(2)]

    outputs = Session(model, create_device(*providers)).run(IMAGES[:128])

    assert [len(provider.batches) for provider in providers] == [1, 1]
    assert_matches_reference(outputs, model, IMAGES[:128])


def limit_memory(max_batch_size):
    def check_batch(record):
        if record.shape[0] > max_batch_size:
            raise RuntimeError(OUT_OF_MEMORY)

    return RecordingProvider(check_batch)


def test_out_of_memory_halves_batch_size(model):
    provider = limit_memory(20)

    outputs = Session(model, create_device(provider)).run(IMAGES[:70])

    assert {batch.shape[0] for batch in provider.batches} == {16}
    assert_matches_reference(outputs, model, IMAGES[:70])


def test_out_of_memory_at_batch_size_one_raises_user_error(model):
    with pytest.raises(UserError, match="out of memory at batch size 1"):
        Session(model, create_device(limit_memory(0))).run(IMAGES[:2])


def test_executor_error_reaches_caller_and_later_requests_succeed(model):
    errors = [RuntimeError("kernel failed")]

    def raise_once(_record):
        if errors:
            raise errors.pop()

    session = Session(model, create_device(RecordingProvider(raise_once)))

    with pytest.raises(RuntimeError, match="kernel failed"):
        session.run(IMAGES[:2])
    assert_matches_reference(session.run(IMAGES[:2]), model, IMAGES[:2])


def test_fp16_runs_only_after_real_inputs_have_verified_it(model):
    provider = RecordingProvider()
    session = Session(model, create_device(provider), allow_fp16=True)
    session.warm_up(IMAGES[0])
    assert [batch.fp16 for batch in provider.batches] == [False, True]

    unverified = IMAGES[: FP16_CHECK_ROWS - 1]
    assert_matches_reference(session.run(unverified), model, unverified)
    assert session.describe_precision().startswith("fp32 until")
    session.run(IMAGES[:1])
    provider.batches.clear()

    assert_matches_reference(session.run(IMAGES), model, IMAGES, atol=2e-3)
    assert {batch.fp16 for batch in provider.batches} == {True}
    assert session.describe_precision() == session.precision == "fp16"


def test_fp16_is_rejected_when_real_inputs_differ(model):
    graph = onnx.load(model)
    for tensor, value in zip(graph.graph.initializer, (255e3, 8e3), strict=True):
        tensor.float_data[0] = value  # 255e3 is outside the fp16 range.
    graph = graph.SerializeToString()
    session = Session(graph, create_device(), allow_fp16=True)
    session.warm_up(IMAGES[0])

    assert_matches_reference(session.run(IMAGES), graph, IMAGES)
    assert session.describe_precision().startswith("fp32: fp16 error")


def test_batch_that_overflows_fp16_is_rerun_in_fp32():
    graph, bright = build_graph("output = Identity(floats)"), np.full((2, 1), 255, np.uint8)
    provider = OverflowingProvider()
    session = Session(graph, create_device(provider), allow_fp16=True)
    session.run(np.full((FP16_CHECK_ROWS, 1), 10, np.uint8))
    provider.batches.clear()

    assert_matches_reference(session.run(bright), graph, bright)
    assert [batch.fp16 for batch in provider.batches] == [True, False]


def test_environment_variable_disables_fp16(model, monkeypatch):
    monkeypatch.setenv("FACECLI_FP16", "0")
    session = Session(model, create_device(), allow_fp16=True)

    assert_matches_reference(session.run(IMAGES), model, IMAGES)
    assert session.describe_precision() == "fp32"


@requires_gpu
@pytest.mark.parametrize("count", [1, 7, 150])
def test_gpu_matches_cpu(model, count):
    session = Session(model, "cuda", allow_fp16=True)

    assert session.device.name == "cuda"
    assert_matches_reference(session.run(IMAGES[:count]), model, IMAGES[:count], fp16.MAX_ERROR)


@pytest.fixture
def mock_driver(monkeypatch):
    monkeypatch.setattr(providers, "find_driver", lambda: Driver(cuda=13, gpus=1))
    monkeypatch.setattr(
        providers, "_find_cuda_providers", providers._find_cuda_providers.__wrapped__
    )


def test_device_selection_prints_nothing(mock_driver, capfd):
    """Without a GPU, the CUDA provider logs the same warnings before it fails to start."""
    select_device("auto")

    assert capfd.readouterr() == ("", "")


def test_fallback_reason_names_missing_cuda_libraries(mock_driver):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this onnxruntime build has no CUDA provider")
    if find_library("cublas") or find_spec("nvidia"):
        pytest.skip("CUDA libraries are installed")

    assert select_device("auto").fallback_reason.startswith("cannot load libcublas")
