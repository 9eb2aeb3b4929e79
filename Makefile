# PYTHON, VENV, PG_BIN and LOOP=uvloop select the interpreter, environment, server and event loop.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Most tests spend their time waiting for a server, so there are more workers than cores.
WORKERS ?= 6
# The tests start many Python processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint api-snapshot reference pgbouncer coverage test test-browser test-dialect test-ha bench soak

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[testing]'
	@touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

$(VENV)/.bench: $(VENV)/.dev benchmarks/requirements.txt
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	@touch $@

install: $(VENV)/.dev

demo: $(VENV)/.base
	@$(BIN)/python examples/demo.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api-snapshot: $(VENV)/.dev
	$(BIN)/python tests/project/test_public_api.py

reference: $(VENV)/.dev
	$(BIN)/python tests/project/test_reference.py

pgbouncer:
	@tests/install-pgbouncer

test: lint pgbouncer
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal $(ARGS)

coverage: $(VENV)/.dev pgbouncer
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal --cov --cov-report term --cov-report html $(ARGS)

test-browser: $(VENV)/.dev
	$(BIN)/pytest tests/browser $(ARGS)

test-dialect: $(VENV)/.dev
	$(BIN)/python tests/dialect_suite/compare.py $(ARGS)

test-ha: $(VENV)/.dev
	tests/ha/install $(VENV)
	$(BIN)/pytest tests/ha $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.dev pgbouncer
	$(BIN)/python -m soak $(ARGS)
