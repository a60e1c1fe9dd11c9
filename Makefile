PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
BIN := $(VENV)/bin

.PHONY: quickstart install install-vllm test test-gpu test-slow test-vllm lint

quickstart: install
	$(BIN)/paceline run configs/quickstart.toml

install: $(VENV)/installed

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "slow and not vllm"

install-vllm: $(VLLM_VENV)/installed

test-vllm: install install-vllm
	PATH="$(CURDIR)/tests/vllm/bin:$$PATH" VLLM_VENV="$(abspath $(VLLM_VENV))" $(BIN)/pytest -m vllm --timeout 900

test-gpu: install
	TEST_ON_GPU=1 $(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Paceline needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VLLM_VENV)/installed: tests/vllm/requirements.txt
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --requirement $<
	touch $@
