PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*/*)

.PHONY: demo test bench clean

demo: $(VENV)/.installed-study
	$(BIN)/structdrop demo

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

bench: $(VENV)/.installed-dev
	$(BIN)/pytest bench

clean:
	rm -rf $(VENV) build *.egg-info structdrop_fast/_backends/*/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with one extra, again whenever the native code has changed.
$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
