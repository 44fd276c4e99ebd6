PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOUND_PYTHON := PATH="$(abspath $(BIN)):$$PATH" $(PYTHON)
NEON := build/neon
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*/*)

SHELL := bash
export OUT ?= build
GPU_JOBS ?= 6
GPU_FIRST := tests/gpu/test_gpu_monte_carlo.py tests/gpu/test_gpu_layers.py tests/gpu/test_gpu_kernels.py \
	tests/gpu/test_gpu_transformers.py tests/kernels/cuda/test_cuda_on_gpu.py tests/gpu/test_gpu_study.py
GPU_KERNELS := tests/compiler/test_gpu_plans.py tests/kernels/triton --ignore-glob='*_compiled.py' \
	--ignore-glob='*/test_triton_plans.py' --ignore-glob='*_availability.py' \
	--deselect tests/kernels/triton/test_triton_moments.py::test_it_compiles_once_and_without_spills
# Takes a limit in seconds, after which pytest reports what it has, and the name of its log.
gpu_pytest = > >(tee $(OUT)/$(2).log) 2>&1 OMP_NUM_THREADS=1 PYTHONUNBUFFERED=1 PATH="$(abspath $(BIN)):$$PATH" \
	timeout --signal=INT --kill-after=15 $(1) $(PYTHON) -m pytest -p bench.gpu.plugin --tb=short

.PHONY: demo test docs bench neon gpu gpu-test gpu-bench gpu-first gpu-networks gpu-kernels gpu-layers gpu-build \
	gpu-dry-run environment clean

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

# Four slices, the most telling first. Each ends within eight minutes, its build included, and adds its results to
# $(OUT)/gpu-results.jsonl as they come.
gpu:
	$(MAKE) --keep-going --jobs=1 gpu-first gpu-networks gpu-kernels gpu-layers

gpu-test:
	$(MAKE) --keep-going --jobs=1 gpu-first gpu-kernels

gpu-bench:
	$(MAKE) --keep-going --jobs=1 gpu-networks gpu-layers

gpu-first: SLICE = $(GPU_FIRST)
gpu-kernels: SLICE = $(GPU_KERNELS)
gpu-first gpu-kernels: gpu-build
	$(call gpu_pytest,380,$@) -v -n $(GPU_JOBS) --dist loadgroup --max-worker-restart=20 --timeout=180 \
		--timeout-method=thread $(SLICE) $(ARGS)

# The first command only fills the compilers' caches. What it autotunes beside other processes is thrown away.
gpu-networks: SLICE = bench/gpu/bench_1_networks.py
gpu-layers: SLICE = bench/gpu --ignore=bench/gpu/bench_1_networks.py
gpu-networks gpu-layers: gpu-build
	-STRUCTDROP_CACHE_DIR=$$(mktemp -d) $(call gpu_pytest,150,$@-compile) -n $(GPU_JOBS) --maxschedchunk=1 \
		--benchmark-disable $(SLICE) $(ARGS)
	STRUCTDROP_CACHE_DIR=$$(mktemp -d) $(call gpu_pytest,220,$@) -v --benchmark-quiet $(SLICE) $(ARGS)

# Only the CUDA library, and only for this card.
gpu-build: environment
	mkdir -p $(OUT)
	nvidia-smi > $(OUT)/gpu.txt
	STRUCTDROP_BUILD_CPU=0 TORCH_CUDA_ARCH_LIST="$$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader)" \
		$(FOUND_PYTHON) setup.py --quiet build_ext --inplace

# The tests' Python on fake CUDA tensors, and then the tests and the benchmarks on tiny CPU tensors.
gpu-dry-run: export STRUCTDROP_GPU_DRY_RUN = 1
gpu-dry-run: export TRITON_INTERPRET = 1
gpu-dry-run: export CUDA_VISIBLE_DEVICES =
gpu-dry-run: environment
	mkdir -p $(OUT)
	rm -f $(OUT)/gpu-results.jsonl
	$(call gpu_pytest,0,gpu-fake) -p on_fake_gpu --assert=plain --disable-warnings $(GPU_FIRST) $(GPU_KERNELS)
	$(call gpu_pytest,0,gpu-first) tests/gpu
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
