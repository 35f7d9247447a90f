import itertools
import os
import threading

import pytest

from serving.common.parallel import get_cpu_count, map_in_order


@pytest.mark.parametrize(
    ("quota", "expected"), [("max 100000", 8), ("150000 100000", 2), ("9900000 100000", 8)]
)
def test_cpu_count_follows_affinity_and_cgroup_quota(tmp_path, monkeypatch, quota, expected):
    (tmp_path / "cpu.max").write_text(f"{quota}\n")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)

    assert get_cpu_count(tmp_path / "cpu.max") == expected


def test_map_in_order_preserves_order_when_later_items_finish_first():
    second_finished = threading.Event()

    def process(item):
        return (second_finished.set() if item else second_finished.wait(), item)[1]

    assert list(map_in_order(process, [0, 1], thread_count=2)) == [0, 1]


def test_map_in_order_reads_bounded_input_ahead():
    items = itertools.count()

    assert next(map_in_order(str, items, thread_count=2)) == "0"
    assert next(items) <= 8
