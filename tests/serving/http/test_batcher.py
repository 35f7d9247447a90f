import asyncio
import threading
from contextlib import closing

import pytest
from starlette.exceptions import HTTPException

from serving.errors import ImageError
from serving.http.batcher import Batcher


class DoublingModel:
    """Records its chunks. While `released` is clear, it blocks inside one."""

    def __init__(self):
        self.chunks = []
        self.entered, self.released = threading.Event(), threading.Event()
        self.released.set()

    def process(self, chunk):
        self.chunks.append(chunk)
        self.entered.set()
        assert self.released.wait(60)
        return [2 * number for number in chunk]


def submit_items(batcher, model, *items, is_cancelled=lambda: False):
    return asyncio.ensure_future(batcher.submit(items, model.process, is_cancelled))


async def block_worker(batcher, model):
    model.entered.clear()
    model.released.clear()
    request = submit_items(batcher, model, 0)
    await asyncio.to_thread(model.entered.wait, 60)
    return request


def run_scenario(scenario, max_pending=100):
    with closing(Batcher(1, max_pending)) as batcher:
        return asyncio.run(scenario(batcher))


def test_single_request_runs_off_the_event_loop():
    async def submit_request(batcher):
        return await batcher.submit([None], lambda _: [threading.get_ident()], lambda: False)

    assert run_scenario(submit_request) != [threading.get_ident()]


def test_queued_requests_share_chunks_only_within_one_model():
    old_model, new_model = DoublingModel(), DoublingModel()

    async def submit_requests(batcher):
        await submit_items(batcher, new_model, *range(20))  # The chunk size adapts to this.
        requests = [await block_worker(batcher, old_model)]
        requests += [submit_items(batcher, old_model, number) for number in (1, 2, 3)]
        requests.append(submit_items(batcher, new_model, 4, 5))
        await asyncio.sleep(0)
        old_model.released.set()
        return await asyncio.gather(*requests)

    assert run_scenario(submit_requests) == [[0], [2], [4], [6], [8, 10]]
    assert old_model.chunks == [[0], [1, 2, 3]]
    assert new_model.chunks[-1] == [4, 5]


def test_full_queue_returns_503_until_it_drains():
    model = DoublingModel()

    async def overfill_queue(batcher):
        accepted = [await block_worker(batcher, model), submit_items(batcher, model, 1)]
        with pytest.raises(HTTPException) as error:
            await submit_items(batcher, model, 2)
        model.released.set()
        await asyncio.gather(*accepted)
        return error.value, await submit_items(batcher, model, 3)

    error, results = run_scenario(overfill_queue, max_pending=2)

    assert (error.status_code, error.headers, results) == (503, {"Retry-After": "1"}, [6])


def test_cancelled_request_skips_the_model():
    model = DoublingModel()

    async def submit_request(batcher):
        return await submit_items(batcher, model, 1, is_cancelled=lambda: True)

    (outcome,) = run_scenario(submit_request)

    assert isinstance(outcome, ImageError)
    assert model.chunks == []


def test_batcher_propagates_error_and_keeps_worker_running():
    model = DoublingModel()

    async def submit_requests(batcher):
        with pytest.raises(TypeError):
            await submit_items(batcher, model, None)
        return await submit_items(batcher, model, 5)

    assert run_scenario(submit_requests) == [10]
