"""Running and measuring subprocesses."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.harness.paths import REPOSITORY

_MEMORY_SAMPLE_INTERVAL_SECONDS = 0.2
_STARTUP_TIMEOUT_SECONDS = 120


class CommandMeasurement(NamedTuple):
    seconds: float
    peak_mb: float  # resident memory of the process and its children
    stdout: str

    @property
    def last_number(self) -> float:
        return float(self.stdout.split()[-1])


class RunningServer(NamedTuple):
    port: int
    pid: int  # also the id of its process group


def build_environment(**overrides: str) -> dict[str, str]:
    """Return the environment variables, with this interpreter's scripts first on PATH."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, **overrides}


def run_command(*command: object, cwd: Path | None = None, **variables: str) -> CommandMeasurement:
    """Run and measure `command`. Exit with its output if it fails."""
    arguments = [str(argument) for argument in command]
    environment = build_environment(**variables)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time, peak_bytes = time.perf_counter(), 0
        process = subprocess.Popen(
            arguments, cwd=cwd, env=environment, stdout=stdout, stderr=stderr
        )
        # A blocked thread detects the exit immediately, whereas `wait(timeout)` polls.
        (waiter := threading.Thread(target=process.wait)).start()
        while waiter.is_alive():
            waiter.join(_MEMORY_SAMPLE_INTERVAL_SECONDS)
            with suppress(psutil.Error):
                root = psutil.Process(process.pid)
                tree = [root, *root.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in tree))
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if exit_code := process.wait():
            command_line = subprocess.list2cmdline(arguments)
            sys.exit(f"{command_line} exited with {exit_code}:\n{stdout.read()}{stderr.read()}")
        return CommandMeasurement(seconds, peak_bytes / 1e6, stdout.read())


def run_module(
    module: str, *arguments: object, cwd: Path | None = None, **variables: str
) -> CommandMeasurement:
    """Run and measure `python -m benchmarks.<module>`."""
    command = (sys.executable, "-m", f"benchmarks.{module}", *arguments)
    return run_command(*command, cwd=cwd, PYTHONPATH=str(REPOSITORY), **variables)


@contextmanager
def start_server(command: Sequence[object], health_path: str) -> Iterator[RunningServer]:
    """Run `command` with `--port` set to a free loopback port, and wait until it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            env=build_environment(),
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that one signal reaches its workers too
        )
        try:
            deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
            while not _is_healthy(f"http://127.0.0.1:{port}{health_path}"):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(
                        f"{command[0]} exited or was not healthy within "
                        f"{_STARTUP_TIMEOUT_SECONDS} s:\n{log.read()}"
                    )
                time.sleep(0.2)
            yield RunningServer(port, process.pid)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
