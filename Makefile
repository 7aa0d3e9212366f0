PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install search test lint

# The only step that needs the network.
install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

search: install
	$(BIN)/shardtune search gpt --devices 2 --train $(ARGS)

# The tests that start Ray run alone, since Ray gives up starting on a busy machine.
test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --ignore tests/cluster
	$(BIN)/python -m pytest tests/cluster

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
