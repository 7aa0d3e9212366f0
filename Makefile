PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install search test test-all lint

# These two are the only steps that need the network.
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

# The tests that start Ray run alone, since Ray gives up starting on a busy machine.
test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --ignore tests/cluster --ignore tests/slow
	$(BIN)/python -m pytest tests/cluster

test-all: test
	$(BIN)/python -m pytest tests/slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
