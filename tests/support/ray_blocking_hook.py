"""Preloaded into Ray workers. It blocks them mid-task, so that a kill loses in-flight work."""

import os
import sys
import time
from pathlib import Path

# While this directory exists, a worker that opens *.blocking.jpg records its PID there and blocks.
BARRIER_DIRECTORY = Path(os.environ["BARRIER_DIRECTORY"])


def block_on_open(event, arguments):
    if (
        event == "open"
        and str(arguments[0]).endswith(".blocking.jpg")
        and BARRIER_DIRECTORY.exists()
    ):
        (BARRIER_DIRECTORY / str(os.getpid())).mkdir()
        while BARRIER_DIRECTORY.exists():
            time.sleep(0.05)


sys.addaudithook(block_on_open)
