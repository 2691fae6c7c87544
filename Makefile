PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Two files at a time, since most of a test's time is one core importing.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
SIZES ?= 1B 8B
# -P keeps this folder off the path, where transformers would take kernels/ for a package of its own.
FROM_SOURCE = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 TRITON_INTERPRET=0 $(GPU_PYTHON) -P

.PHONY: run test test-process lint setup bench gpu-present
.PHONY: gpu-check gpu-check-tests gpu-check-searches gpu-check-speed gpu-check-attention

# Overrides go in ARGS, as in: make run ARGS="search=mcts data.limit=100"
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

# Installs nothing, so that it runs on a GPU image with no network. Each part is a target too, for a short visit.
gpu-check: gpu-check-tests gpu-check-searches gpu-check-speed gpu-check-attention

gpu-check-tests: gpu-present
	$(FROM_SOURCE) -m pytest tests/kernels/gpu/launched $(ARGS)

gpu-check-searches gpu-check-speed: gpu-check-%: gpu-present
	$(FROM_SOURCE) -m branchwise.engine.benchmark.gpu_check $* $(SIZES)

gpu-check-attention: gpu-present
	$(FROM_SOURCE) -m branchwise.kernels.gpu.benchmark

gpu-present:
	@$(FROM_SOURCE) -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
		f"gpu-check needs an NVIDIA GPU, and torch {torch.__version__} in {sys.executable} sees none. " \
		"Name another Python with GPU_PYTHON=..., or test the kernels without a GPU by make test.")'
	@$(FROM_SOURCE) -c 'import triton; print("Triton", triton.__version__)'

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
