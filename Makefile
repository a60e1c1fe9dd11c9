PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
PROGRAMS ?= .venv-programs
BIN := $(VENV)/bin
PIP_INSTALL := pip install --quiet --disable-pip-version-check $(PIP_FLAGS)
PYTEST := pytest $(PYTEST_FLAGS)
DEBIAN := bubblewrap busybox-static chromium chromium-driver firefox-esr iproute2 munge openssl podman \
	prometheus runc slurm-client slurmctld slurmd strace systemd
CONDA_FORGE := etcd geckodriver kubernetes-helm kubernetes-server=1.34
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
WITH_PROGRAMS := PATH="$(CURDIR)/tests/vllm/bin:$(abspath $(PROGRAMS))/bin:$$PATH" VLLM_VENV="$(abspath $(VLLM_VENV))"
# Collecting only these files saves importing torch.
LIBRARY_TESTS = --timeout 900 $(shell grep -rlF --include="test_*.py" mark.library tests)
OFFLINE := DO_NOT_TRACK=1 WANDB_ERROR_REPORTING=false WANDB_MODE=offline
# These wait much of the time, so more processes than cores pay.
LONG_TESTS := $(WITH_PROGRAMS) $(BIN)/$(PYTEST) --numprocesses 3 --dist loadfile --no-loadscope-reorder --timeout 900

.PHONY: quickstart install install-libraries install-model install-programs install-vllm \
	test test-extended test-gpu test-libraries test-slow test-slow-and-vllm test-vllm lint docs

quickstart: install
	$(BIN)/paceline run configs/quickstart.toml

install: $(VENV)/installed

install-vllm: $(VLLM_VENV)/installed

install-libraries: $(VENV)-classic-verifiers/installed $(VENV)-agents/installed

# The tests themselves never reach the hub. One file comes first to fix the commit,
# because a mirror may name a newer commit than it holds.
install-model: install
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python -c 'import huggingface_hub as hub; hub.hf_hub_download("$(MODEL)", "config.json")'
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python -c 'from paceline._core.hub import model_folder; model_folder("$(MODEL)")'

# Needs root and micromamba. Without a program, its tests skip.
install-programs:
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $(DEBIAN) > /dev/null
	micromamba create --quiet --yes --prefix $(abspath $(PROGRAMS)) --channel conda-forge $(CONDA_FORGE)

test: install-model
	$(BIN)/$(PYTEST) --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: install-model
	$(LONG_TESTS) -m "(slow or system) and not (vllm or library)"

test-vllm: install-model install-vllm
	$(LONG_TESTS) -m "vllm and not library"

# In one pool, so that no core idles while one kind finishes.
test-slow-and-vllm: install-model install-vllm
	$(LONG_TESTS) -m "(slow or system or vllm) and not library"

test-libraries: install-libraries
	$(OFFLINE) $(VENV)-optional/bin/python -m $(PYTEST) -m "library(name='optional')" $(LIBRARY_TESTS)
	$(OFFLINE) $(VENV)-classic-verifiers/bin/python -m $(PYTEST) -m "library(name='classic-verifiers')" $(LIBRARY_TESTS)
	$(OFFLINE) $(VENV)-agents/bin/python -m $(PYTEST) -m "library(name='agents')" $(LIBRARY_TESTS)

test-extended: test-slow-and-vllm test-libraries

test-gpu: install
	$(BIN)/python -m tests.gpu

docs: install
	$(BIN)/python docs/write_config_keys.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Paceline needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/$(PIP_INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VLLM_VENV)/installed: tests/vllm/requirements.txt
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/$(PIP_INSTALL) --no-deps --requirement $<
	touch $@

$(VENV)-optional/installed: tests/libraries/optional.txt $(VENV)/installed
	$(install-over)

$(VENV)-classic-verifiers/installed: tests/libraries/classic-verifiers.txt $(VENV)-optional/installed
	$(install-over)

$(VENV)-agents/installed: tests/libraries/agents.txt $(VENV)-optional/installed
	$(install-over)

# A virtual environment with the packages that the first prerequisite lists, over those of the second.
site-packages = "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')"
define install-over
$(PYTHON) -m venv --clear --without-pip $(@D)
$(BIN)/pip --python $(@D)/bin/python $(filter-out pip,$(PIP_INSTALL)) --no-deps --requirement $<
echo "import site; site.addsitedir('"$(call site-packages,$(dir $(word 2,$^)))"')" > $(call site-packages,$(@D))/below.pth
touch $@
endef
