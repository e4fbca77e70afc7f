# Each target does its own set-up, in .venv. The GPU targets install nothing, so need no network.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
BASE_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
GPU_PYTHON ?= $(BASE_PYTHON)
WORKERS ?= 2
OLDEST_PYTHON ?= python3.10
# The environment in which `make test-install` tries the wheels on torch 2.6.
OLDEST_TORCH ?= build/torch-2.6
# Versions for pip to install in place of the newest, when it sets up a new VENV.
PINS ?=
GPU_WORKERS ?= auto
SANITIZED ?= tests/kernels/align/test_bounds.py \
	tests/kernels/resize/test_linear.py::test_writes_all_of_the_output_and_nothing_else \
	tests/kernels/span/test_kernel.py::test_writes_all_of_the_output_and_nothing_else \
	tests/kernels/convert/test_convert.py::test_many_jobs_of_any_length_and_alignment_touch_only_their_own_values
# pip compiles nothing above, so Python must keep the bytecode of what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-install test-oldest lint docs dist bench
.PHONY: test-gpu sanitize-gpu bench-gpu build build-gpu

# The install too, or its objects would be compiled again with other flags.
test test-quick test-install lint docs dist bench build: export SHAPESAFE_STRICT_BUILD := 1

demo: $(VENV)/with-demo
	$(BIN)/python setup.py --quiet build_ext --inplace
	$(BIN)/python examples/demo.py

test: build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal -m "not install"

test-quick: build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n $(WORKERS) --quick

test-install: build dist $(OLDEST_TORCH)/ready
	SHAPESAFE_TEST_OLDEST_TORCH=$(abspath $(OLDEST_TORCH))/bin/python \
		$(BIN)/python -m pytest -q -n $(WORKERS) -m install

# A wheel is for one Python, so this environment has the same one as the build.
$(OLDEST_TORCH)/ready: | $(VENV)/with-test
	$(BIN)/python -m venv $(OLDEST_TORCH)
	$(OLDEST_TORCH)/bin/python -m pip install --quiet "torch~=2.6.0" numpy rich safetensors
	touch $@

# The extension does not link torch, so compiling its CUDA again would test nothing new.
test-oldest:
	SHAPESAFE_CUDA=0 $(MAKE) test VENV=.venv-oldest PYTHON=$(OLDEST_PYTHON) \
		PINS="torch~=2.6.0 torchvision~=0.21.0"

lint: $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc -type f | xargs $(BIN)/clang-format --dry-run --Werror

docs: $(VENV)/with-docs
	$(BIN)/mkdocs build --strict

# Its tools have their own environment, since building needs no torch.
dist:
	$(BASE_PYTHON) -m venv --clear build/dist-tools
	build/dist-tools/bin/python -m pip install --quiet "build>=1.6" twine wheel \
		"auditwheel; sys_platform == 'linux'" "patchelf; sys_platform == 'linux'"
	build/dist-tools/bin/python scripts/dist.py

bench: build
	$(BIN)/python -m shapesafe bench --device cpu --json benchmarks/results/
	$(BIN)/python -m benchmarks padding --json benchmarks/results/padding.json
	$(BIN)/python -m benchmarks batch_invariant --json benchmarks/results/batch_invariant.json
	$(BIN)/python -m benchmarks sizes --json benchmarks/results/sizes.json
	$(BIN)/python -m benchmarks run --json benchmarks/results/run.json
	$(BIN)/python -m benchmarks compilers --json benchmarks/results/compilers.json
	$(BIN)/python benchmarks/tables.py

test-gpu: build-gpu
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(GPU_PYTHON) -m pytest -q -m gpu \
		-n $(GPU_WORKERS) --maxprocesses 16 --dist worksteal --durations 10

# Torch's allocator would hide an access past the end of a tensor inside one of its own blocks.
sanitize-gpu: build-gpu
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
		$(GPU_PYTHON) -m pytest -q -m gpu -k "not torch-gpu" $(SANITIZED)

bench-gpu: build-gpu
	$(GPU_PYTHON) benchmarks/gpu.py $(BENCH)

build: $(VENV)/with-test
	$(BIN)/python setup.py --quiet build_ext --inplace

# This machine's cards, as CMake names them.
PRINT_CARDS = import torch; cards = map(torch.cuda.get_device_capability, range(torch.cuda.device_count())); print(*{"%d%d-real" % card for card in cards}, sep=";")

# Not strict, since a newer compiler's warning must not end a rental. Tests fail if CUDA is left out.
build-gpu:
	@$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('This needs a GPU, and torch sees none.')"
	CUDAARCHS="$${CUDAARCHS:-$$($(GPU_PYTHON) -c '$(PRINT_CARDS)')}" \
		$(GPU_PYTHON) setup.py --quiet build_ext --inplace

# Without isolation, this build and the in-place ones above share their object files.
$(VENV)/with-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) "setuptools>=77" "cmake>=3.24" ninja "pybind11>=2.13"
	$(PIP) --no-build-isolation --editable ".[$*]" $(foreach pin,$(PINS),'$(pin)')
	touch $@
