# Set up with: make install && .venv/bin/pre-commit install
# The hooks run the tools in .venv, so they have the same versions as `make lint` and `make docs`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(speech_datamodule|hydra_plugins)/.*\.py$
        pass_filenames: false
      - id: reference
        name: the reference pages match the docstrings
        entry: .venv/bin/python scripts/make_reference.py --check
        language: system
        files: ^(speech_datamodule/.*\.(py|yaml)|docs/(api|configuration)\.md|scripts/make_reference\.py)$
        pass_filenames: false
