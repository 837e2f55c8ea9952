PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv/lowest

.PHONY: demo test lint test-slow test-lowest test-gpu gpu-report bench bench-demos bench-quality

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/dev.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@ .venv/core.installed

# Each direct dependency at the lowest version that pyproject.toml allows.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct -e ".[dev]"
	touch $@

demo: .venv/core.installed
	$(BIN)/python scripts/train.py task=sr

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup

test-slow: .venv/dev.installed
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "slow and not gpu"

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest -q -n auto --maxprocesses 8 --dist loadgroup

test-gpu: .venv/dev.installed
	$(BIN)/pytest -q -m gpu

# It installs nothing, since compute nodes often have no network.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_report $(ARGS)

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks.steps

bench-demos: .venv/dev.installed
	$(BIN)/python -m benchmarks.quality

bench-quality: .venv/dev.installed
	$(BIN)/python -m benchmarks.time_to_score
