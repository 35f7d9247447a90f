import gc

import pytest

from serving.cli.exits import handle_errors


@pytest.fixture(autouse=True)
def restore_gc_thresholds():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)


def test_keyboard_interrupt_wrapped_by_import_error_exits_130():
    with pytest.raises(SystemExit, match="130"), handle_errors():
        raise ImportError("initialization failed") from KeyboardInterrupt()


def test_unexpected_exception_propagates():
    with pytest.raises(ImportError), handle_errors():
        raise ImportError("initialization failed") from ValueError()
