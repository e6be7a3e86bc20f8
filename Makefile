PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-heavy quick lint format bench bench-gpu gpu-check

# The demo needs no development tools, so it does not wait for them.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/.installed
	$(BIN)/tutee demo

# Huge pages spare the tests' many short-lived processes most of their page faults.
test test-heavy quick: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not heavy"

test-heavy: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m heavy

quick: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 -m "not heavy" tests/config tests/data tests/evaluation tests/nets

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .

# DATA is a folder with photos/ and cifar10/; docs/performance.md says more. ARGS may name cases.
BENCH = $(BIN)/python -m benchmarks.peers $(if $(DATA),--data "$(DATA)")

bench: .venv/.installed-dev
	$(BENCH) $(ARGS)

bench-gpu: .venv/.installed-dev
	$(BENCH) --device cuda --precision bf16 --compile --json build/bench-gpu.json $(ARGS)

# It installs nothing, so it works offline: with .venv if there is one, and otherwise with PYTHON's own packages.
gpu-check:
	PYTHONPATH="src:.$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
