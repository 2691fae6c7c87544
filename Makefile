PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Two files at a time, since most of a test's time is one core importing.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
# -P keeps this folder off the path, where transformers would take kernels/ for a package of its own.
FROM_SOURCE = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 TRITON_INTERPRET=0 $(GPU_PYTHON) -P

.PHONY: run test test-process lint setup bench gpu-check

# These keep a CPU's run short. So few samples may leave the gate too small to pass, which need not stop it.
SHORT := model.quantize=int8 budget=512 labels.solutions=4 gate.fraction=0.5 gate.required=false

# Overrides go in ARGS, as in: make run ARGS="search=mcts data.limit=100"
run: ARGS ?= $(if $(shell command -v nvidia-smi),,$(SHORT))
run: .venv/.base
	$(BIN)/branchwise pipeline $(ARGS)

test: .venv/.extras
	$(PYTEST) -m "not process and not bench" $(ARGS)

# Whole flows on Prefect and MLflow, DeepSpeed ranks, gateways, Ray, and pipeline=smoke from the wheel.
test-process: .venv/.extras
	$(PYTEST) -m process $(ARGS)

# As in: make bench ARGS="workload=long-prefix"
bench: .venv/.bench
	$(BIN)/branchwise bench $(ARGS)

# Installs nothing, so that it runs on a GPU image with no network. Parts go in ARGS, as in: make gpu-check ARGS=searches
gpu-check:
	$(FROM_SOURCE) -m branchwise.engine.benchmark.gpu_check $(ARGS)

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
	$(INSTALL) --editable ".[train,hub,ray,bus,dev]"
	touch $@

# From source and never from pip's cache, since a build for another processor is no peer.
.venv/.bench: .venv/.base
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(INSTALL) --no-cache-dir --no-binary llama-cpp-python --editable ".[bench,dev]"
	$(BIN)/pytest --quiet -m bench tests/engine/benchmark
	touch $@
