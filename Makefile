VENV := .venv
PYTHON_VERSION := $(shell cat .python-version)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

# CUDA 12 is the only version that TensorFlow and onnxruntime both support.
EXTRAS := dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda12)

.PHONY: run test test-release lint docs bench studies setup

run: setup
	$(VENV)/bin/dvc repro
	$(VENV)/bin/facecli predict images/

# xdist's own order starts the files with the fewest tests last, and those are the slowest.
test: lint
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --ignore tests/release

# Clean installs, the README's commands and injected faults. They need a package index.
test-release: setup
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile tests/release

docs: setup
	$(VENV)/bin/python docs/params.py > docs/params.md
	$(VENV)/bin/typer pipeline.cli utils docs --name facecli > docs/commands.md

bench: setup
	$(VENV)/bin/python -m benchmarks $(ARGS)

studies: setup
	$(VENV)/bin/python -m benchmarks.studies $(ARGS)

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

setup: $(VENV)/installed

# Without compiled bytecode, every import of TensorFlow takes 20 seconds.
# The .pth file disables telemetry in `mlflow ui`, which does not import facecli.
$(VENV)/installed: pyproject.toml constraints.txt .python-version
	@scripts/create-venv $(VENV) $(PYTHON_VERSION)
	$(VENV)/bin/python -m pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python --compile-bytecode \
		--constraint constraints.txt --editable '.[$(EXTRAS)]'
	echo 'import os; os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")' \
		> $(VENV)/lib/python$(PYTHON_VERSION)/site-packages/facecli-telemetry.pth
	touch $@
