"""Server start-up and shutdown."""

import math
import threading
from functools import partial

from serving.common.parallel import get_cpu_count
from serving.common.project import Project
from serving.http.access import check_bind_address, open_listener
from serving.http.event_loop import exit_on_sigterm, run_event_loop
from serving.http.frontends import run_frontends
from serving.http.logs import log_event
from serving.http.model_manager import ModelManager
from serving.http.model_sources import open_model_source
from serving.http.settings import ServerSettings

# A thread is idle while the GPU runs its tensors, so extra threads keep the cores busy.
_GPU_THREADS_PER_CPU = 3


def run_server(project: Project, settings: ServerSettings) -> None:
    """Serve until SIGTERM or SIGINT, then complete the in-flight requests."""
    check_bind_address(settings)
    exit_on_sigterm()
    source = open_model_source(project, settings.model, settings.watch)
    manager = ModelManager(
        source,
        settings.device,
        unknown=settings.unknown,
        min_confidence=settings.min_confidence,
        max_pixels=settings.max_pixels,
    )
    cpu_count, uses_gpu = get_cpu_count(), bool(manager.predictor.engine.device.accelerators)
    process_count = settings.process_count or (math.ceil(cpu_count / 2) if uses_gpu else 1)
    thread_count = math.ceil(cpu_count * (_GPU_THREADS_PER_CPU if uses_gpu else 1) / process_count)
    stop_event = threading.Event()
    with open_listener(settings.host, settings.port) as listener:
        if manager.is_watching:
            watch = partial(manager.watch_source, settings.poll_interval_seconds, stop_event)
            threading.Thread(target=watch, daemon=True).start()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log_ready = partial(
            log_event,
            "serving",
            url=f"http://{host}:{listener.getsockname()[1]}",
            model=settings.model or str(manager.predictor.path),
            version=manager.current_model.version,
            device=manager.predictor.engine.description,
        )
        try:
            if process_count == 1:
                run_event_loop(manager, listener, settings, thread_count, log_ready)
            else:
                run_frontends(manager, listener, settings, process_count, thread_count, log_ready)
        finally:
            stop_event.set()
            log_event("stopped")
