PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test test-process lint setup

# Overrides go in ARGS, as in: make run ARGS="search=mcts data.limit=100"
run: .venv/.base
	$(BIN)/branchwise pipeline $(ARGS)

test: .venv/.extras
	$(BIN)/pytest -m "not process" $(ARGS)

# Whole flows on Prefect and MLflow, DeepSpeed ranks, and pipeline=smoke.
test-process: .venv/.extras
	$(BIN)/pytest -m process $(ARGS)

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/.extras

# torch goes first and alone, so that no other package chooses its build.
.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/.extras: .venv/.base
	$(INSTALL) --editable ".[train,hub,dev]"
	touch $@
