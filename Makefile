PYTHON ?= python3
BIN := .venv/bin
EXTRAS ?= $(shell [ "$$(uname -s)" = Linux ] && echo dev,dali || echo dev)

.PHONY: demo test test-slow lint types bench gpu-check gpu-study gpu-tables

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

# Two processes, since `runtime=fast` changes how its whole process allocates memory.
bench: .venv/.dev
	mkdir -p build
	$(BIN)/pytest bench -k plain --benchmark-json=build/bench-plain.json
	$(BIN)/pytest bench -k "not plain and not test_command" --benchmark-json=build/bench-fast.json

# These two install nothing, so that they work on a GPU node with no network. In a copy without .git, set COMMIT.
COMMIT ?= $(shell git describe --always --dirty)
UNINSTALLED = PYTHONPATH=$(CURDIR)/build/linked:$(CURDIR)/tests:$(CURDIR)/bench:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON))

gpu-check: | build/linked/cpns
	$(UNINSTALLED) bench/run.py $(JOBS) --commit=$(COMMIT) $(if $(MINUTES),--minutes=$(MINUTES))

gpu-study: | build/linked/cpns
	$(UNINSTALLED) bench/gpu_study.py $(or $(MINUTES),$(error Say how long the machine is at hand: make gpu-study MINUTES=30)) $(RUNS) --commit=$(COMMIT) $(if $(SHARED),--shared) $(if $(CPU),--cpu)

gpu-tables: .venv/.dev
	$(BIN)/python bench/manual.py
	$(BIN)/python bench/full_runs.py
