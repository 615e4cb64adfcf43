PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A change to any of these needs a new install.
INSTALL_INPUTS := pyproject.toml $(wildcard speech_datamodule/native/*.[ch])

.PHONY: install demo test test-long coverage lint docs wheel wheel-check

install: $(VENV)/.installed

# Only the package, which is all that the demo needs.
$(VENV)/.installed-base: $(INSTALL_INPUTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

# The package and the development tools, in the same environment.
$(VENV)/.installed: $(INSTALL_INPUTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed-base

demo: $(VENV)/.installed-base
	$(BIN)/speech-datamodule train data=demo trainer.default_root_dir=$$(mktemp -d)

# Three processes for two cores, since many tests wait for ranks or servers.
test: install
	$(BIN)/pytest --numprocesses=3

test-long: install
	$(BIN)/pytest --numprocesses=2 -m long
	$(BIN)/python scripts/check_kernels.py
	$(BIN)/python scripts/check_platforms.py
	$(BIN)/python scripts/check_oldest.py

# For only some of the tests: make coverage TESTS=tests/cli
# The path is absolute, since a forked worker would take a relative one to be inside its test's folder.
coverage: export COVERAGE_FILE := $(CURDIR)/build/coverage/data
coverage: install
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest --numprocesses=3 $(TESTS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report
	$(BIN)/coverage html

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python scripts/make_reference.py --check
	$(BIN)/mkdocs build --strict

wheel: install
	$(BIN)/python scripts/build_wheel.py

wheel-check: install
	$(BIN)/python scripts/check_install.py
