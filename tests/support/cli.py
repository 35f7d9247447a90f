"""The in-process CLI runner."""

import json
import sys
from typing import NamedTuple

import pytest

from pipeline.cli import main


class CommandOutput(NamedTuple):
    stdout: str
    stderr: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


@pytest.fixture
def facecli(monkeypatch, capfd):
    """Run `facecli` in this process, and assert its exit code."""

    def run_facecli(*arguments, expect=0):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["facecli", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = CommandOutput(*capfd.readouterr())
        assert exit_info.value.code == expect, output
        return output

    return run_facecli
