"""Scheduler tasks, in a module that worker processes can import."""

import os
import signal

import numpy as np


class DoublingRunner:
    def run(self, network, rows):
        if network == "failing":
            raise ValueError("network failed")
        return [2 * np.asarray(rows)[:, 0]]


def report_process_id(_runner, items):
    return [(item, os.getpid()) for item in items]


def double_large_rows(runner, items):
    """Send 1 MiB per item, so that a chunk exceeds the shared buffer, or 8 MiB for item 0."""
    rows = [np.full(1 << (21 if items[0] == 0 else 18), item, np.int32) for item in items]
    return runner.run("doubling", rows)[0].tolist()


def run_failing_network(runner, _items):
    return runner.run("failing", np.zeros((1, 1)))


def kill_own_process(_runner, _items):
    os.kill(os.getpid(), signal.SIGKILL)
