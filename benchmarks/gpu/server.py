"""The throughput of `facecli serve`, with one image per request."""

import json
import multiprocessing
import subprocess
import sys
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.gpu.stages import measure_rate
from benchmarks.serve.client import TimedResponse, encode_post, send_requests
from serving.common.parallel import get_cpu_count

_FACECLI = (sys.executable, "-c", "from pipeline.cli import main; main()")


def measure_server_rate(model: Path, device: str, paths: Sequence[Path]) -> float:
    """The load generators share the server's cores. Each keeps 16 connections busy."""
    client_count = max(1, get_cpu_count() // 2)
    options = ("--model", str(model), "--device", device, "--port=0", "--no-access-log")
    with (
        subprocess.Popen([*_FACECLI, "serve", *options], stderr=subprocess.PIPE) as server,
        multiprocessing.get_context("spawn").Pool(client_count) as pool,
    ):
        try:
            assert server.stderr
            urls = (json.loads(line).get("url") for line in server.stderr)
            send = partial(_send_images, urlsplit(next(filter(None, urls))).port)
            return measure_rate(
                lambda batch: pool.map(send, [batch[i::client_count] for i in range(client_count)]),
                paths,
            )
        finally:
            server.terminate()


def _send_images(port: int, paths: Sequence[Path]) -> None:
    def check_status(path: Path, response: TimedResponse) -> None:
        if response.status != 200:
            raise RuntimeError(f"{path}: status {response.status}: {response.body!r}")

    send_requests(port, ((_encode_request(path), path) for path in paths), check_status)


@cache
def _encode_request(path: Path) -> bytes:
    return encode_post("/predict", path.read_bytes())
