PYTHON ?= python3
BIN := .venv/bin
COMPILED := $(shell grep -rl --include='*.py' '^\# cython:' src) $(shell find src -name '*.pxd' -o -name '*.lark')
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-slow scenarios lint clean

demo: .venv/built
	$(BIN)/gridcep demo

test: .venv/built .venv/tools
	$(BIN)/python -m pytest -n auto --dist loadgroup -m "not slow"

# Real Ray clusters, the browser, and long runs of real processes.
test-slow: .venv/built .venv/tools
	$(BIN)/python -m pytest -n auto --dist loadgroup -m slow

# 2,000 random runs of a cluster, each against the answer of `run`.
scenarios: .venv/built .venv/tools
	$(BIN)/python -m tests.scenarios.fuzz cluster --seeds 2000

lint: .venv/built .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv build dist src/*.egg-info
	find src -name '*.so' -delete

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Compiles the hot loops in place, and again whenever one of them changes.
.venv/built: pyproject.toml setup.py constraints.txt $(COMPILED) | $(BIN)/python
	@echo "Installing gridcep and compiling its hot loops. This takes a minute or two."
	$(INSTALL) --editable .
	@$(BIN)/python -m compileall -q src
	@touch $@

# The extras, and what the tests and the linters need.
.venv/tools: constraints.txt | $(BIN)/python
	$(INSTALL) --requirement constraints.txt
	@touch $@
