PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint types

# The demo needs neither DALI nor the developer tools, so it has a lighter set-up of its own.
.venv/.base: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install -e ".[dev$(if $(filter Linux,$(shell uname -s)),$(COMMA)dali)]"
	touch $@
COMMA := ,

demo: .venv/.base
	$(BIN)/cpns train +exp=demo

test: .venv/.dev
	$(BIN)/pytest -m "not slow" -n 2

test-slow: .venv/.dev
	$(BIN)/pytest -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot read package-dir, so it finds the package through a link.
types: .venv/.dev
	mkdir -p build/types && ln -sfn ../.. build/types/cpns
	MYPYPATH=build/types $(BIN)/mypy -p cpns.engine -p cpns.kernels -p cpns.pipelines -p cpns.configs
