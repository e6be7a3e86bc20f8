PYTHON ?= python3
BIN := .venv/bin
LOCK := requirements-dev.lock
INSTALL := $(BIN)/pip install --quiet --constraint $(LOCK) --editable
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-heavy test-soak quick lint format docs lock bench bench-gpu gpu-check

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The demo needs no development tools, so it does not wait for them.
.venv/.installed: pyproject.toml $(LOCK) | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml $(LOCK) | $(BIN)/pip
	$(INSTALL) ".[dev,docs]"
	touch .venv/.installed $@

# Brings the lock file into line with pyproject.toml, and keeps every version that still fits. ARGS=--upgrade takes the
# newest ones instead. It does not wait for the environment, which a stale lock file may be unable to install.
lock: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --extra dev --extra docs --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make lock" --output-file $(LOCK) $(ARGS)

demo: .venv/.installed
	$(BIN)/tutee demo

# Huge pages spare the tests' many short-lived processes most of their page faults.
test test-heavy test-soak quick: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1

test: .venv/.installed-dev
	$(PYTEST) -m "not heavy and not soak"

test-heavy: .venv/.installed-dev
	$(PYTEST) -m "heavy and not soak"

test-soak: .venv/.installed-dev
	$(PYTEST) -m soak

quick: .venv/.installed-dev
	$(PYTEST) -m "not heavy and not soak" tests/config tests/data tests/evaluation tests/nets

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .

docs: .venv/.installed-dev
	$(BIN)/mkdocs build

# DATA is a folder with photos/ and cifar10/; docs/performance.md says more. ARGS may name cases.
BENCH = $(BIN)/python -m benchmarks.peers $(if $(DATA),--data "$(DATA)")

bench: .venv/.installed-dev
	$(BENCH) $(ARGS)

bench-gpu: .venv/.installed-dev
	$(BENCH) --device cuda --precision bf16 --compile --json build/bench-gpu.json $(ARGS)

# It installs nothing, so it works offline: with .venv if there is one, and otherwise with PYTHON's own packages.
gpu-check:
	PYTHONPATH="src:.$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
