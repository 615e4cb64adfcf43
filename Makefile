PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-long lint wheel-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(wildcard speech_datamodule/native/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/speech-datamodule train data=demo trainer.default_root_dir=$$(mktemp -d)

# Three processes for two cores, since many tests wait for ranks or servers.
test: install
	$(BIN)/pytest --numprocesses=3

test-long: install
	$(BIN)/pytest --numprocesses=2 -m long
	$(BIN)/python scripts/check_kernels.py
	$(BIN)/python scripts/check_oldest.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: install
	$(BIN)/python scripts/check_install.py
