PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOUND_PYTHON := PATH="$(abspath $(BIN)):$$PATH" $(PYTHON)
NEON := build/neon
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*/*)

.PHONY: demo test bench neon gpu gpu-dry-run environment clean

demo: $(VENV)/.installed-study
	$(BIN)/structdrop demo --picture demo.png

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# For example: make bench ARGS="-k headline", or ARGS=--tiny to see only that they work.
bench: $(VENV)/.installed-bench
	$(BIN)/pytest bench --benchmark-columns=median,iqr,rounds --benchmark-sort=name $(ARGS)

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

gpu: environment
	$(FOUND_PYTHON) -m bench.gpu

gpu-dry-run: environment
	$(FOUND_PYTHON) -m bench.gpu --dry-run

# Any environment with torch and pytest will do, so that no network is needed. Only if there is none is one made.
environment:
	$(FOUND_PYTHON) -c "import importlib.util as u; exit(not all(map(u.find_spec, ['torch', 'pytest'])))" \
		|| $(MAKE) $(VENV)/.installed-dev

clean:
	rm -rf $(VENV) build *.egg-info structdrop_fast/_kernels/*/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with one extra, again whenever the native code has changed.
$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing, and compiling the kernels. This takes a few minutes."
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
