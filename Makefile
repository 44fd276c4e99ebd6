PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOUND_PYTHON := PATH="$(abspath $(BIN)):$$PATH" $(PYTHON)
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*/*)

.PHONY: demo test bench gpu gpu-dry-run environment clean

demo: $(VENV)/.installed-study
	$(BIN)/structdrop demo --picture demo.png

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# For example: make bench ARGS="-k headline", or ARGS=--tiny to see only that they work.
bench: $(VENV)/.installed-dev
	$(BIN)/pytest bench --benchmark-columns=median,iqr,rounds --benchmark-sort=name $(ARGS)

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
