PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
RUNS := .venv/.runs
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

# These build a wheel, or run whole benchmarks and searches.
SLOW := tests/benchmarks tests/test_install.py tests/lab/test_tune.py

.PHONY: run demo test test-slow lint

run: $(RUNS)
	$(BIN)/think-proxy serve $(ARGS)

demo: $(RUNS)
	$(BIN)/think-proxy demo $(ARGS)

# Many tests wait for a timeout or a process, so four workers pay even on two cores.
test: $(READY)
	$(BIN)/pytest -n 4 --dist worksteal --ignore-glob '*_browser.py' $(SLOW:%=--ignore %) $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -n 3 --dist worksteal $(SLOW) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What the proxy itself needs. CEL comes only as wheels, and not for every Python.
$(RUNS): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	@$(INSTALL) --only-binary :all: cel-expr-python 2>/dev/null \
		|| echo "CEL could not be installed for this Python. All else works, but no guard with an expression."
	touch $@

# And the tools that check it.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@ $(RUNS)

# Slower checks with needs of their own. Each file says what it runs.
include $(wildcard make/*.mk)
