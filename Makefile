# Each target first makes .venv and installs vltk into it. PYTHON names the interpreter to use.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PYTEST := "$(BIN)/pytest" --numprocesses auto --maxprocesses 4 --dist loadfile
export PATH := $(BIN):$(PATH)
# The tests start hundreds of commands, each of which would compile vltk again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all lint

install: .venv/.installed

demo: .venv/.installed
	bash pipelines/demo.sh

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | .venv/bin/pip
	"$(BIN)/pip" install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | .venv/bin/pip
	"$(BIN)/pip" install --editable ".[dev]"
	touch $@ .venv/.installed
