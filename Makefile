PYTHON ?= python3
BIN := .venv/bin
# Only the tests use PyTorch. On Linux, PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu gets its small build.
TORCH ?= torch==2.13.0

.PHONY: demo test lint

demo: .venv/.demo
	$(BIN)/tilebridge demo

test: lint .venv/.newest-triton
	$(BIN)/pytest -n 2
	PYTHONPATH=.venv/newest-triton $(BIN)/pytest -n 2 tests/frontends/triton
	$(BIN)/tilebridge bench --quick

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[cpu,cuda,hip,triton]'
	touch $@

.venv/.test: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]' '$(TORCH)' 'triton==3.6.*'
	touch $@

# The bridge's tests run on the oldest supported Triton, and again on the newest.
.venv/.newest-triton: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/newest-triton 'triton==3.9.*'
	touch $@
