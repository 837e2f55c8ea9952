PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
LOWEST := .venv/lowest

.PHONY: demo docs site test lint test-slow test-guides test-lowest test-gpu gpu-report bench bench-demos bench-quality

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/dev.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@ .venv/core.installed .venv/docs.installed

.venv/docs.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[docs]"
	touch $@ .venv/core.installed

# Each direct dependency at the lowest version that pyproject.toml allows.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct -e ".[dev]"
	touch $@

demo: .venv/core.installed
	$(BIN)/python scripts/train.py task=sr

# A broken link fails the build.
site: .venv/docs.installed
	$(BIN)/python -m docsite.keys
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docsite . build/site

docs: site
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site $(PORT)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup

test-slow: .venv/dev.installed
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "slow and not gpu"

test-guides: .venv/dev.installed
	$(BIN)/python -m docsite.guides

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
