# Each target first makes .venv and installs vltk into it. PYTHON names the interpreter to use.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: install demo test test-all lint

install: .venv/.installed

demo: .venv/.installed
	bash pipelines/demo.sh

test: .venv/.installed-dev
	"$(BIN)/pytest" -m "not slow"

test-all: .venv/.installed-dev
	"$(BIN)/pytest"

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
