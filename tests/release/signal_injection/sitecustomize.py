"""Signal the `dvc repro` process group when one stage raises a given audit event."""

import json
import os
import sys

stage, target_event, argument_suffix, signal_number = json.loads(os.environ["SIGNAL_INJECTION"])
has_signaled = False


def send_signal_once(event, arguments):
    global has_signaled
    if event != target_event or has_signaled:
        return
    if any(str(argument).endswith(argument_suffix) for argument in arguments[:2]):
        has_signaled = True
        print("Signal injected", flush=True)
        os.killpg(0, signal_number)


if os.environ.get("DVC_STAGE") == stage:
    sys.addaudithook(send_signal_once)
