PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install search test test-all test-gpu lint

# Only installing needs the network. The other targets install what they lack first.
install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

search: install
	$(BIN)/shardtune search gpt --devices 2 --train --trials auto $(ARGS)

# The tests fill the cores with processes, and start Python many times.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest
# Each file stays in one process, so that its fixtures are set up once.
BY_FILE := --dist loadfile --no-loadscope-reorder
# Ray gives up starting on a busy machine, so its tests have a phase of their own. They wait much,
# which leaves room for two at a time. These tests of clusters start no Ray.
WITHOUT_RAY := $(patsubst %,tests/cluster/test_%.py,hierarchical racing_saves remote run_folder stored_runs uris)
WITH_RAY := $(filter-out $(WITHOUT_RAY),$(sort $(wildcard tests/cluster/test_*.py)))
SIDE_BY_SIDE := --numprocesses auto --maxprocesses 8 $(BY_FILE) \
	$(addprefix --ignore=,$(WITH_RAY) tests/slow)
TWO_AT_A_TIME := --numprocesses auto --maxprocesses 2 $(BY_FILE)
# This test would take the files of any other Ray for a leak.
ALONE := tests/slow/test_kill_driver.py

# These tests are of CPUs, also on a machine that has GPUs.
test test-all: export CUDA_VISIBLE_DEVICES :=

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow" $(SIDE_BY_SIDE)
	$(PYTEST) -m "not slow" $(TWO_AT_A_TIME) $(WITH_RAY)

test-all: test
	$(PYTEST) -m slow $(SIDE_BY_SIDE)
	$(PYTEST) -m slow $(TWO_AT_A_TIME) --ignore=$(ALONE) $(WITH_RAY) tests/slow
	$(PYTEST) -m slow $(ALONE)

test-gpu: $(VENV)/.installed-dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: PyTorch sees no GPU on this machine.")'
	$(BIN)/shardtune doctor --accelerator cuda
	$(PYTEST) -rs tests/gpu
	$(PYTEST) -rs tests/manual/test_examples.py -k 'own_loop and torchrun'

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
