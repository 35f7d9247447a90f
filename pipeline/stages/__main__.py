"""`python -m pipeline.stages STAGE [CANDIDATE]`, which runs the code in the working directory."""

import sys

from pipeline.stages import run_stage
from serving.cli.exits import handle_errors

with handle_errors():
    run_stage(*sys.argv[1:3])
