PYTHON ?= python3
BIN := .venv/bin
EXTRAS ?= $(shell [ "$$(uname -s)" = Linux ] && echo dev,dali || echo dev)

.PHONY: demo test test-slow lint types bench gpu-check

# The demo needs neither DALI nor the developer tools, so it has a lighter set-up of its own.
.venv/.base: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install -e ".[$(EXTRAS)]"
	touch $@

demo: .venv/.base
	$(BIN)/cpns train +exp=demo

test: .venv/.dev
	$(BIN)/pytest -m "not slow" -n 2 --dist loadfile

test-slow: .venv/.dev
	$(BIN)/pytest -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# The package under its import name, without installing it. mypy needs this too: it cannot read package-dir.
build/linked/cpns:
	mkdir -p $(@D) && ln -sfn ../.. $@

types: .venv/.dev | build/linked/cpns
	MYPYPATH=build/linked $(BIN)/mypy -p cpns.engine -p cpns.kernels -p cpns.pipelines -p cpns.configs

bench: .venv/.dev
	$(BIN)/python bench/run.py all

# Installs nothing, so that it works on a GPU node with no network.
gpu-check: | build/linked/cpns
	PYTHONPATH=$(CURDIR)/build/linked:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) bench/run.py gpu-check
