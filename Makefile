# Every target first sets up .venv, from the versions in requirements.lock.
NEW_ENOUGH = import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do $$p -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$p && break; done)
INSTALL = .venv/bin/python -m pip install --quiet --constraint requirements.lock --editable

.PHONY: run test lint

run: .venv/.installed
	.venv/bin/python -m spec.run +experiment=glm_dspark

test: .venv/.installed-test
	.venv/bin/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/.installed-test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/bin/python:
	$(or $(PYTHON),$(error Python 3.11 or newer is needed. Install it, or name it with PYTHON=...)) -m venv .venv

.venv/.installed: pyproject.toml requirements.lock | .venv/bin/python
	$(INSTALL) .
	@touch $@

.venv/.installed-test: pyproject.toml requirements.lock | .venv/bin/python
	$(INSTALL) '.[test]'
	@touch $@ .venv/.installed
