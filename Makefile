PYTHON_VERSION := $(shell cat .python-version)
VENV := .venv
BIN := $(VENV)/bin

# The interpreter of that version on the PATH or, if there is none, conda-forge's build of it.
DOWNLOADED_PYTHON := .python/$(PYTHON_VERSION)/bin/python
PRINT_EXECUTABLE := -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null
PYTHON := $(or $(shell python$(PYTHON_VERSION) $(PRINT_EXECUTABLE)),$(DOWNLOADED_PYTHON))

# pip does not compile the installed packages, since most of their modules are never imported.
# Python must then cache the bytecode of the others at their first import.
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup
CORE_TESTS := $(addprefix tests/unit/,config data io stats store)
CORE_TESTS += $(addprefix tests/unit/models/,test_function.py test_user_code.py)

.PHONY: example test test-core lint benchmark lock
.DELETE_ON_ERROR:

example: $(VENV)/run.installed  ## Install pinned dependencies and run config.yaml.
	$(BIN)/snakemake --cores 4

test: $(VENV)/test.installed  ## Install every extra too, and run the tests.
	$(PYTEST) $(ARGS)

test-core: $(VENV)/test-core.installed  ## Test the readers, statistics and store with no extra.
	$(PYTEST) $(CORE_TESTS) $(ARGS)

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile

benchmark: $(VENV)/test.installed  ## Compare with other tools: make benchmark ARGS=workflows
	$(BIN)/pip install --quiet --constraint envs/test.txt rapidstats scors skore
	$(BIN)/python benchmarks/run.py $(ARGS)

lock: $(VENV)/pyvenv.cfg  ## Pin the newest versions that pyproject.toml allows.
	$(BIN)/pip install --quiet --upgrade uv
	$(BIN)/python envs/lock.py

# python3 is resolved outside the checkout, where pyenv does not read .python-version.
$(DOWNLOADED_PYTHON):
	cd / && python3 -m venv --clear "$(CURDIR)/.python/installer"
	.python/installer/bin/pip install --quiet --requirement envs/installer.txt
	.python/installer/bin/python envs/install_python.py $(PYTHON_VERSION) .python/$(PYTHON_VERSION)

$(VENV)/pyvenv.cfg: .python-version | $(filter $(DOWNLOADED_PYTHON),$(PYTHON))
	"$(PYTHON)" -m venv --clear $(VENV)

# Each lock file also satisfies `make example`, which must not replace its pins.
$(VENV)/%.installed: envs/%.txt pyproject.toml $(VENV)/pyvenv.cfg
	$(PIP_INSTALL) --requirement $<
	$(PIP_INSTALL) --no-deps --editable .
	$(BIN)/python -m compileall -q scripts
	rm -f $(VENV)/*.installed
	touch $@ $(VENV)/run.installed
