"""Worker processes that run tasks. They hold no model, and send tensors through a `Channel`."""

import contextlib
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from queue import Empty, SimpleQueue
from typing import Any

from serving.engine.channel import Channel, create_channel, make_picklable
from serving.engine.inputs import Runner, Task
from serving.errors import UserError


def start_process(target: Callable[..., None], *args: Any, **env: str) -> BaseProcess:
    """Start a daemon process, with `env` added to its environment."""
    # Unlike multiprocessing, loky neither forks nor re-imports the caller's main module.
    from loky.backend.process import LokyProcess

    env |= {"OPENBLAS_NUM_THREADS": "1"}  # There is already one process per core.
    process = LokyProcess(target=target, args=args, daemon=True, env=env)
    process.start()
    return process


def run_timed[Item, Result](
    task: Task[Item, Result], runner: Runner, chunk: Sequence[Item]
) -> tuple[list[Result], float]:
    """Return the task's results, and the CPU seconds that it used on this thread."""
    start_time = time.thread_time()
    return task(runner, chunk), time.thread_time() - start_time


class WorkerPool:
    """Starts its processes in the background. They exit when it is garbage-collected."""

    def __init__(self, size: int, first_task: Task[Any, Any]) -> None:
        self.has_failed = False
        self._idle_workers: SimpleQueue[_Worker | Exception] = SimpleQueue()
        arguments = (self._idle_workers, size, first_task)
        threading.Thread(target=_start_workers, args=arguments, daemon=True).start()

    def run[Item, Result](
        self, task: Task[Item, Result], runner: Runner, chunk: Sequence[Item], *, block: bool
    ) -> tuple[list[Result], float] | None:
        """Like `run_timed`, in a worker. Without `block`, return None if no worker is idle."""
        try:
            worker = self._idle_workers.get(block)
        except Empty:
            return None
        try:
            if isinstance(worker, Exception):
                raise worker
            return worker.run(task, runner, chunk)
        except Exception:
            self.has_failed = True
            raise
        finally:
            self._idle_workers.put(worker)


class _Worker:
    def __init__(self, task: Task[Any, Any]) -> None:
        self._channel, remote_channel = create_channel()
        # The process exits at end-of-file, so it cannot outlive a parent that was killed.
        weakref.finalize(self, self._channel.connection.close)
        with remote_channel.connection:
            self._process = start_process(_serve_tasks, remote_channel)
        self._task = task
        self._channel.connection.send((task, None))

    def wait_until_ready(self) -> None:
        self._exchange_messages(None, None)

    def run(self, task: Task[Any, Any], runner: Runner, chunk: Sequence[Any]) -> Any:
        changed_task, self._task = None if task is self._task else task, task
        start_time = time.thread_time()
        results, seconds = self._exchange_messages((changed_task, chunk), runner)
        return results, seconds + time.thread_time() - start_time

    def _exchange_messages(self, message: object, runner: Any) -> Any:
        try:
            if message:
                self._channel.connection.send(message)
            reply = self._channel.serve_requests(runner)
        except (EOFError, OSError) as error:
            self._process.join(timeout=1)
            raise UserError(
                f"worker process {self._process.pid} died with exit code "
                f"{self._process.exitcode}; exit code -9 usually means out of memory"
            ) from error
        if isinstance(reply, Exception):
            raise reply
        return reply


def _start_workers(
    idle_workers: SimpleQueue[_Worker | Exception],
    count: int,
    task: Task[Any, Any],
) -> None:
    try:
        for worker in [_Worker(task) for _ in range(count)]:
            worker.wait_until_ready()
            idle_workers.put(worker)
    except Exception as error:
        idle_workers.put(error)


def _serve_tasks(channel: Channel) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    with contextlib.suppress(EOFError, ConnectionError):
        task, _ = channel.connection.recv()
        reply: object = None
        while True:
            channel.connection.send(reply)
            changed_task, chunk = channel.connection.recv()
            task = changed_task or task
            try:
                reply = run_timed(task, channel, chunk)
            except Exception as error:
                error.add_note(f"In the worker process: {traceback.format_exc()}")
                reply = make_picklable(error)
