"""Execution providers: opening onnxruntime sessions, and selecting the device."""

import contextlib
import io
import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import onnxruntime as ort

from serving.errors import UserError, format_error
from serving.runtime.nvidia import find_driver

type DeviceName = Literal["auto", "cpu", "cuda"]

_CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_FATAL_ONLY = 4
# A convolution, because onnxruntime does not load cuDNN until one runs.
_TEST_GRAPH = """
    <ir_version: 8, opset_import: ["" : 17]>
    test (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) <float[1, 1, 1, 1] w = {2}> {
        y = Conv(x, w)
    }"""


@dataclass(frozen=True)
class Provider:
    """One onnxruntime execution provider on one device."""

    device: Literal["cpu", "cuda"] = "cpu"
    index: int = 0

    def open_session(
        self, graph: bytes, *, thread_count: int = 1, fp16: bool = False
    ) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.intra_op_num_threads = thread_count
        # Spinning idle threads would take cores from the threads that decode.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = _LOG_FATAL_ONLY
        providers: list[str | tuple[str, dict[str, object]]] = [_CPU_PROVIDER]
        if self.device == "cuda":
            cuda_options: dict[str, object] = {
                "device_id": self.index,
                "cudnn_conv_algo_search": "HEURISTIC",
                # TF32 rounds as coarsely as fp16 but would bypass the fp16 check. Disabling it also
                # bars tensor cores for fp16 convolutions, so an fp16 session enables it.
                "use_tf32": int(fp16),
            }
            providers.insert(0, (_CUDA_PROVIDER, cuda_options))
        try:
            session = ort.InferenceSession(graph, options, providers=providers, enable_fallback=0)
        except Exception as error:  # onnxruntime's errors share no narrower base class.
            raise UserError(f"onnxruntime cannot load the graph: {format_error(error)}") from error
        session.disable_fallback()
        # A request for CUDA can silently produce a CPU session; only `get_providers` reveals it.
        if self.device == "cuda" and _CUDA_PROVIDER not in session.get_providers():
            raise UserError("the CUDA provider failed to start: run `facecli doctor`")
        return session


@dataclass(frozen=True)
class Device:
    """Where sessions run. Without `accelerators`, a graph runs on its caller's thread."""

    accelerators: tuple[Provider, ...] = ()
    fallback_reason: str | None = None  # why "auto" did not select CUDA

    @property
    def name(self) -> Literal["cpu", "cuda"]:
        return self.accelerators[0].device if self.accelerators else "cpu"


def select_device(requested: DeviceName | Device) -> Device:
    """Resolve a device name. "auto" and "cuda" select every visible GPU."""
    if isinstance(requested, Device):
        return requested
    if requested == "cpu":
        return Device()
    if requested not in ("auto", "cuda"):
        raise UserError(f"device must be auto, cpu or cuda, not {requested!r}")
    try:
        return Device(_find_cuda_providers())
    except UserError as error:
        if requested == "cuda":
            raise UserError(f"device cuda is not available: {error}") from error
        return Device(fallback_reason=str(error))


def run_test_graph(provider: Provider) -> None:
    import onnx

    graph = onnx.parser.parse_model(_TEST_GRAPH).SerializeToString()
    provider.open_session(graph).run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})


@cache
def _find_cuda_providers() -> tuple[Provider, ...]:
    """Return the GPUs on which a test convolution runs. Raise `UserError` if there is none."""
    if _CUDA_PROVIDER not in ort.get_available_providers():
        raise UserError("this onnxruntime build has no CUDA provider")
    driver = find_driver()
    if driver is None:
        raise UserError("no NVIDIA driver was found")
    if driver.gpus == 0:
        raise UserError("the NVIDIA driver reports no GPU")
    # The CUDA provider logs to stderr even if it starts, which would corrupt the server's JSON log.
    ort.set_default_logger_severity(_LOG_FATAL_ONLY)
    # `preload_dlls` reports missing libraries on stdout, which is reserved for predictions.
    with contextlib.redirect_stdout(io.StringIO()) as preload_output:
        ort.preload_dlls()
    providers, reason = [], ""
    for provider in (Provider("cuda", index) for index in range(driver.gpus)):
        try:
            run_test_graph(provider)
            providers.append(provider)
        except Exception as error:  # onnxruntime's errors share no narrower base class.
            reason = format_error(error)[:300]
    if not providers:
        libraries = ", ".join(re.findall(r"Failed to load (\S+):", preload_output.getvalue()))
        raise UserError(f"cannot load {libraries}; {reason}" if libraries else reason)
    return tuple(providers)
