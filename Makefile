# PYTHON selects the interpreter of a new environment. Without it, tools/find_python.sh searches.
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install install-dev demo test test-gpu test-install
# The targets share one environment.
.NOTPARALLEL:

install:
	@tools/install.sh "$(VENV)"

install-dev:
	@tools/install.sh "$(VENV)" dev

demo: install
	$(BIN)/mmseg-diff demo

test: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# `make test-gpu VENV=` installs nothing, and runs the checkout on PYTHON, by default python3.
ifeq ($(VENV),)
test-gpu:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(PYTHON),python3) benchmarks/gpu.py
else
test-gpu: install-dev
	$(BIN)/python benchmarks/gpu.py
endif

test-install:
	tests/install.sh
