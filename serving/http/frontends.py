"""Several HTTP processes in front of one device.

Each frontend process parses requests and decodes images, and holds no model. The main process
runs their tensors, and sends them each change of model or status.
"""

import contextlib
import itertools
import os
import signal
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import NamedTuple

from serving.engine.channel import Channel, create_channel
from serving.engine.classification import ClassificationTask
from serving.engine.inputs import Runner
from serving.engine.workers import start_process
from serving.errors import UserError
from serving.http.drift_monitor import DriftMonitor
from serving.http.event_loop import run_event_loop
from serving.http.served_model import ModelProvider, ModelStatus, ServedModel
from serving.http.settings import ServerSettings
from serving.media.memory_budget import decode_budget
from serving.runtime.batching import Tensor, Tensors

_SYNC_INTERVAL_SECONDS = 0.05


class _ModelUpdate(NamedTuple):
    model_id: int
    version: str
    task: ClassificationTask
    drift_monitor: DriftMonitor | None


class _Frontend:
    """The main process's side of one frontend, and the `Runner` for its requests."""

    def __init__(
        self,
        listener: socket.socket,
        settings: ServerSettings,
        process_count: int,
        thread_count: int,
        metrics_directory: str,
    ) -> None:
        self._runners: dict[str, Runner] = {}  # by model id, until the frontend releases one
        self.control, remote_control = Pipe()
        channels = [create_channel() for _ in range(thread_count)]
        arguments = listener, settings, process_count, remote_control, [end for _, end in channels]
        self.process = start_process(
            _run_frontend, *arguments, PROMETHEUS_MULTIPROC_DIR=metrics_directory
        )
        remote_control.close()
        for channel, remote_channel in channels:
            remote_channel.connection.close()
            threading.Thread(target=self._serve_channel, args=(channel,), daemon=True).start()

    def send_model(self, model_id: int, model: ServedModel) -> None:
        self._runners[str(model_id)] = model.runner
        self.control.send(_ModelUpdate(model_id, model.version, model.task, model.drift_monitor))

    def receive_message(self) -> None:
        """Receive the id of a model that no request uses any more, or None for "ready"."""
        self._runners.pop(str(self.control.recv()), None)

    def run(self, network: str, rows: Tensors) -> list[Tensor]:
        model_id, _, name = network.partition("/")
        return self._runners[model_id].run(name, rows)

    def _serve_channel(self, channel: Channel) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            channel.serve_requests(self)


def run_frontends(
    provider: ModelProvider,
    listener: socket.socket,
    settings: ServerSettings,
    process_count: int,
    thread_count: int,
    on_ready: Callable[[], None],
) -> None:
    """Serve until this process is interrupted. Raise `UserError` if a frontend dies."""
    with tempfile.TemporaryDirectory(prefix="facecli-metrics-") as metrics_directory:
        arguments = listener, settings, process_count, thread_count, metrics_directory
        frontends = [_Frontend(*arguments) for _ in range(process_count)]
        listener.close()  # Otherwise it would still accept connections during the shutdown.
        try:
            updates = _send_updates(provider, frontends)
            next(updates)
            for frontend in frontends:
                frontend.receive_message()
            on_ready()
            by_connection = {frontend.control: frontend for frontend in frontends}
            for _ in updates:
                for connection in wait(list(by_connection), _SYNC_INTERVAL_SECONDS):
                    by_connection[connection].receive_message()  # type: ignore[index]
        except (EOFError, ConnectionError) as error:
            raise UserError("a server process died, possibly out of memory") from error
        finally:
            for frontend in frontends:
                frontend.process.terminate()  # SIGTERM completes its requests first.
            for frontend in frontends:
                frontend.process.join()


def _send_updates(provider: ModelProvider, frontends: Sequence[_Frontend]) -> Iterator[None]:
    """On each iteration, send the model and the status if they have changed."""
    model, status = None, None
    for model_id in itertools.count():
        if provider.current_model is not model:
            model = provider.current_model
            for frontend in frontends:
                frontend.send_model(model_id, model)
        if (current_status := provider.get_status()) != status:
            status = current_status
            for frontend in frontends:
                frontend.control.send(status)
        yield


class _RemoteRunner:
    def __init__(self, model_id: int, idle_channels: SimpleQueue[Channel]) -> None:
        self._model_id, self._idle_channels = model_id, idle_channels

    def run(self, network: str, rows: Tensors) -> list[Tensor]:
        channel = self._idle_channels.get()
        try:
            return channel.run(f"{self._model_id}/{network}", rows)
        finally:
            self._idle_channels.put(channel)


class _RemoteModelProvider:
    """A frontend's copy of the main process's model and status."""

    current_model: ServedModel

    def __init__(self, control: Connection, channels: Sequence[Channel]) -> None:
        self._control = control
        self._idle_channels: SimpleQueue[Channel] = SimpleQueue()
        self._released_ids: SimpleQueue[int] = SimpleQueue()
        for channel in channels:
            self._idle_channels.put(channel)
        self._receive_update()  # the model
        self._receive_update()  # the status

    def get_status(self) -> ModelStatus:
        return self._status

    def synchronize(self) -> None:
        """Report readiness and apply updates. Stop this process if the main process dies."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._control.send(None)
            while True:
                if self._control.poll(1):
                    self._receive_update()
                while not self._released_ids.empty():
                    self._control.send(self._released_ids.get())
        os.kill(os.getpid(), signal.SIGTERM)

    def _receive_update(self) -> None:
        update = self._control.recv()
        if isinstance(update, ModelStatus):
            self._status = update
            return
        runner = _RemoteRunner(update.model_id, self._idle_channels)
        weakref.finalize(runner, self._released_ids.put, update.model_id)
        self.current_model = ServedModel(update.version, update.task, runner, update.drift_monitor)


def _run_frontend(
    listener: socket.socket,
    settings: ServerSettings,
    process_count: int,
    control: Connection,
    channels: Sequence[Channel],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The main process reports Ctrl-C.
    decode_budget.capacity_bytes //= process_count
    provider = _RemoteModelProvider(control, channels)
    start_synchronizing = threading.Thread(target=provider.synchronize, daemon=True).start
    run_event_loop(provider, listener, settings, len(channels), start_synchronizing)
