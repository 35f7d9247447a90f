import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from serving.errors import ImageError
from serving.media.decoding import decode_image, reserve_decoded_image
from serving.media.memory_budget import MemoryBudget, decode_budget
from tests.support.environment import run_command
from tests.support.waiting import wait_until

TIMEOUT_SECONDS = 60
CONCURRENT_DECODE_SCRIPT = """
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from serving.media.memory_budget import decode_budget
from serving.media.resizing import load_tensor

def get_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

decode_budget.capacity_bytes = 2**28
initial_bytes = get_peak_bytes()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda path: load_tensor(path, (8, 8, 3), "stretch"), [Path("large.png")] * 4))
print(get_peak_bytes() - initial_bytes)
"""


def test_budget_blocks_until_release_and_admits_in_arrival_order():
    budget, admitted = MemoryBudget(100), []

    def reserve_bytes(byte_count):
        with budget.reserve(byte_count):
            admitted.append((byte_count, budget.reserved_bytes))

    with ThreadPoolExecutor(2) as pool, budget.reserve(60):
        pool.submit(reserve_bytes, 500)
        wait_until(lambda: budget.waiting_count == 1)
        pool.submit(reserve_bytes, 10)
        wait_until(lambda: budget.waiting_count == 2)
        assert admitted == []

    assert admitted == [(500, 500), (10, 10)]


def test_nested_reservations_run_one_at_a_time_without_deadlock():
    budget, barrier = MemoryBudget(100), threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def reserve_nested(_index):
        with budget.reserve(30):
            barrier.wait()
            with budget.reserve(80):
                return budget.reserved_bytes

    with ThreadPoolExecutor(3) as pool:
        totals = sorted(pool.map(reserve_nested, range(3), timeout=TIMEOUT_SECONDS))

    assert totals == [110, 140, 170]
    assert budget.reserved_bytes == 0


def test_reservation_is_held_in_context_and_released_after_error():
    file = io.BytesIO()
    Image.new("RGB", (1500, 1500)).save(file, "PNG")

    with reserve_decoded_image(file.getvalue()):
        assert decode_budget.reserved_bytes >= 4 * 1500**2
    with pytest.raises(ImageError, match="truncated"):
        decode_image(file.getvalue()[:-200])

    assert decode_budget.reserved_bytes == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_concurrent_large_decodes_peak_near_one_decode():
    Image.new("RGBA", (5000, 5000), (200, 0, 0, 128)).save("large.png", compress_level=1)

    peak_bytes = int(run_command(sys.executable, "-c", CONCURRENT_DECODE_SCRIPT).stdout)

    assert peak_bytes < 1.6 * 8 * 5000**2
