import gc
import itertools
import os
import subprocess
import sys

import psutil
import pytest

from serving.engine.scheduler import ChunkSizer, Scheduler
from serving.errors import UserError
from tests.support.environment import REPOSITORY
from tests.support.tasks import (
    DoublingRunner,
    double_large_rows,
    kill_own_process,
    report_process_id,
    run_failing_network,
)
from tests.support.waiting import wait_until

RUNNER = DoublingRunner()


@pytest.fixture(scope="module", params=["threads", "staged"])
def scheduler(request):
    return Scheduler(mode=request.param, cpu_count=2)


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("count", [0, 1, 300])
def test_results_keep_input_order(scheduler, count):
    results = scheduler.map(double_large_rows, RUNNER, range(count))

    assert list(results) == list(range(0, 2 * count, 2))


def test_network_error_reaches_caller(scheduler):
    with pytest.raises(ValueError, match="network failed"):
        list(scheduler.map(run_failing_network, RUNNER, [1]))


def test_result_is_yielded_before_idle_input_is_read_again(scheduler):
    items = itertools.count()
    results = scheduler.map(report_process_id, RUNNER, items, is_input_idle=lambda: True)

    assert [next(results)[0] for _ in range(20)] == list(range(20))
    assert next(items) == 20


@pytest.mark.parametrize("uses_gpu", [False, True])
def test_auto_mode_moves_cheap_items_to_workers_in_order(uses_gpu):
    scheduler = Scheduler(uses_gpu=uses_gpu, cpu_count=2)
    results = scheduler.map(report_process_id, RUNNER, itertools.count())

    for expected, (item, process_id) in enumerate(itertools.islice(results, 10**9)):
        assert item == expected
        if process_id != os.getpid():
            break

    assert process_id != os.getpid()
    assert expected > 0


def test_dead_worker_raises_user_error_and_next_job_gets_new_workers():
    scheduler = Scheduler(mode="staged", cpu_count=1)

    with pytest.raises(UserError, match=r"worker process \d+ died with exit code -9"):
        list(scheduler.map(kill_own_process, RUNNER, range(5)))
    assert list(scheduler.map(double_large_rows, RUNNER, [4])) == [8]


def test_workers_exit_when_scheduler_is_released():
    ((_, process_id),) = Scheduler(mode="staged", cpu_count=1).map(report_process_id, RUNNER, [0])

    gc.collect()

    assert process_id != os.getpid()
    wait_until(lambda: not is_running(process_id))


def test_workers_exit_when_parent_is_killed():
    script = (
        "from serving.engine.scheduler import Scheduler\n"
        "from tests.support.tasks import report_process_id\n"
        "scheduler = Scheduler(mode='staged', cpu_count=1)\n"
        "print(next(scheduler.map(report_process_id, None, [0]))[1], flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=REPOSITORY, **pipes) as parent:
        process_id = int(parent.stdout.readline())
        assert is_running(process_id)
        parent.kill()

    wait_until(lambda: not is_running(process_id))


def test_chunk_size_grows_gradually_and_shrinks_at_once():
    sizer, sizes = ChunkSizer(max_size=6), []
    for cpu_seconds in (0, 0, 0, 10):
        sizer.record(sizer.size, cpu_seconds)
        sizes.append(sizer.size)

    assert sizes == [2, 4, 6, 1]


def test_chunks_grow_with_the_job_up_to_a_limit():
    sizer, sizes = ChunkSizer(max_size=1000), []
    for job_seconds in (0, 2, 60, 3600):
        for _ in range(10):
            sizer.record(sizer.size, 0.015 * sizer.size, job_seconds)
        sizes.append(sizer.size)

    assert sizes == [2, 9, 26, 26]
