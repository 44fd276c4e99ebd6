PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOUND_PYTHON := PATH="$(abspath $(BIN)):$$PATH" $(PYTHON)
NEON := build/neon
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*/*)

SHELL := bash
export OUT ?= build
GPU_JOBS ?= 6
GPU_TESTS := tests/gpu tests/kernels/cuda/test_cuda_on_gpu.py tests/compiler/test_gpu_plans.py tests/kernels/triton \
	--ignore-glob='*_compiled.py' --ignore-glob='*/test_triton_plans.py'
# Takes a limit in seconds, after which pytest reports what it has, and the name of its log.
gpu_pytest = > >(tee $(OUT)/$(2).log) 2>&1 OMP_NUM_THREADS=1 PYTHONUNBUFFERED=1 PATH="$(abspath $(BIN)):$$PATH" \
	timeout --signal=INT --kill-after=15 $(1) $(PYTHON) -m pytest -p bench.gpu.plugin --tb=short

.PHONY: demo test docs bench neon gpu gpu-test gpu-bench gpu-build gpu-dry-run environment clean

demo: $(VENV)/.installed-study
	$(BIN)/structdrop demo --picture demo.png

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# The API reference, from the docstrings.
docs: $(VENV)/.installed-docs
	$(BIN)/pdoc structdrop_fast --docformat google --no-show-source --output-directory build/reference

# For example: make bench ARGS="-k headline", or ARGS=--tiny to see only that they work.
bench: $(VENV)/.installed-bench
	$(BIN)/pytest bench --ignore=bench/gpu --benchmark-columns=median,iqr,rounds --benchmark-sort=name $(ARGS)

# Checks the NEON kernels on an emulated ARM processor. On Debian or Ubuntu, after `dpkg --add-architecture arm64`, it
# needs qemu-user, g++-aarch64-linux-gnu, libpython3-dev:arm64, libstdc++6:arm64 and libgomp1:arm64.
neon: $(NEON)/python $(NEON)/libstructdrop_baseline.so
	rm -rf $(NEON)/structdrop_fast && cp -r structdrop_fast $(NEON) && cp $(NEON)/*.so $(NEON)/structdrop_fast/_kernels/cpu
	PYTHONPATH=$(NEON):$(NEON)/packages:tests qemu-aarch64 -cpu neoverse-n1 $(NEON)/python tests/kernels/cpu/workload.py \
		$(NEON)/libstructdrop_baseline.so

$(NEON)/python: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --target $(NEON)/packages --only-binary :all: \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-deps "torch==2.10.*" numpy
	$(BIN)/python -m pip install --quiet --target $(NEON)/packages --only-binary :all: \
		--platform manylinux2014_aarch64 filelock fsspec hypothesis jinja2 networkx pytest sympy tqdm typing-extensions
	echo 'int Py_BytesMain(int, char**); int main(int n, char** words) { return Py_BytesMain(n, words); }' \
		| aarch64-linux-gnu-gcc -x c - -o $@ $$(aarch64-linux-gnu-python3-config --embed --ldflags)

$(NEON)/libstructdrop_baseline.so: $(BUILD_INPUTS) | $(NEON)/python
	aarch64-linux-gnu-g++ -std=c++17 -O3 -ffp-contract=fast -fopenmp -fPIC -shared -Wno-psabi csrc/cpu/*.cpp -o $@

# Each of the two ends within eight minutes, its build included, and writes to $(OUT) as it goes.
gpu:
	$(MAKE) --keep-going --jobs=1 gpu-test gpu-bench

gpu-test: gpu-build
	$(call gpu_pytest,380,gpu-tests) -v -n $(GPU_JOBS) --dist loadgroup --max-worker-restart=20 --timeout=180 \
		--timeout-method=thread --junitxml=$(OUT)/gpu-tests.xml $(GPU_TESTS) $(ARGS)

# The first command only fills the compilers' caches. Routes that it measures beside other processes are thrown away.
gpu-bench: gpu-build
	-STRUCTDROP_CACHE_DIR=$$(mktemp -d) $(call gpu_pytest,150,gpu-compile) -n $(GPU_JOBS) --maxschedchunk=1 \
		--benchmark-disable bench/gpu $(ARGS)
	rm -rf $(OUT)/routes $(OUT)/gpu-bench.jsonl
	STRUCTDROP_CACHE_DIR=$(OUT) $(call gpu_pytest,220,gpu-bench) -v --benchmark-quiet bench/gpu $(ARGS)

# Only the CUDA library, and only for this card.
gpu-build: environment
	mkdir -p $(OUT)
	nvidia-smi > $(OUT)/gpu.txt
	STRUCTDROP_BUILD_CPU=0 TORCH_CUDA_ARCH_LIST="$$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader)" \
		$(FOUND_PYTHON) setup.py --quiet build_ext --inplace

gpu-dry-run: export STRUCTDROP_GPU_DRY_RUN = 1
gpu-dry-run: export TRITON_INTERPRET = 1
gpu-dry-run: export CUDA_VISIBLE_DEVICES =
gpu-dry-run: environment
	mkdir -p $(OUT)
	rm -f $(OUT)/gpu-bench.jsonl
	$(call gpu_pytest,0,gpu-tests) --junitxml=$(OUT)/gpu-tests.xml tests/gpu
	STRUCTDROP_CACHE_DIR=$$(mktemp -d) $(call gpu_pytest,0,gpu-bench) --benchmark-quiet --tiny bench/gpu

# Any environment with torch and pytest's plugins will do, so that no network is needed. Else one is made.
environment:
	$(FOUND_PYTHON) -c "import torch, pytest_benchmark, pytest_timeout, xdist" \
		|| $(MAKE) $(VENV)/.installed-dev

clean:
	rm -rf $(VENV) build *.egg-info structdrop_fast/_kernels/cpu/*.so structdrop_fast/_kernels/gpu/cuda/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with one extra, again whenever the native code has changed.
$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing, and compiling the kernels. This takes a few minutes."
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
