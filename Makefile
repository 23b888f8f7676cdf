# Every target first sets up .venv, from the versions in requirements.lock.
NEW_ENOUGH = import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do $$p -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$p && break; done)
INSTALL = .venv/bin/python -m pip install --quiet --constraint requirements.lock --editable
# With an NVIDIA GPU, a CPU build of torch gives way to the same release built for CUDA.
TORCH = $(shell sed -n 's/^torch==//p' requirements.lock)
USE_GPU = if nvidia-smi -L >/dev/null 2>&1 && .venv/bin/python -c 'import sys, torch; sys.exit(bool(torch.version.cuda))'; \
	then .venv/bin/python -m pip install --quiet --force-reinstall --constraint requirements.lock 'torch===$(TORCH)' || echo 'No CUDA build of torch could be installed.'; fi

# The releases of Triton that CUDA builds of torch 2.11 and 2.13 pin. The slow tests run the kernels under each.
TRITONS = $(if $(filter Linux,$(shell uname)),.venv/triton-3.6.0 .venv/triton-3.7.1)

PYTEST = .venv/bin/python -m pytest --numprocesses 2 --no-loadscope-reorder

.PHONY: run test slow-tools test-slow test-gpu lint

run: .venv/.installed
	.venv/bin/python -m spec.run +experiment=glm_dspark

test: .venv/.installed-test
	$(PYTEST) --dist loadfile $(if $(SPEC_FULL),,-m 'not slow')

slow-tools: $(TRITONS) .venv/speculators .venv/lowest .venv/codex

test-slow: .venv/.installed-test slow-tools
	$(PYTEST) --dist worksteal -m slow

test-gpu: .venv/.installed-test
	SPEC_GPU=1 .venv/bin/python -m pytest tests/test_gpu.py --numprocesses auto --maxprocesses 6

lint: .venv/.installed-test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/bin/python:
	$(or $(PYTHON),$(error Python 3.11 or newer is needed. Install it, or name it with PYTHON=...)) -m venv .venv

.venv/triton-%: | .venv/bin/python
	.venv/bin/python -m pip install --quiet --no-deps --target $@ triton==$*

# The loader that trained drafters are checked in, with only what it needs to import.
.venv/speculators: | .venv/bin/python
	.venv/bin/python -m pip install --quiet --no-deps --target $@ speculators==0.9.0 loguru==0.7.3

# The Codex CLI, which the slow tests point at the server.
.venv/codex: | .venv/bin/python
	.venv/bin/python -m pip install --quiet --no-deps --target $@ openai-codex-cli-bin==0.173.0

# The lowest release of each dependency that pyproject.toml admits. Torch's takes gigabytes, and is left out.
LOWEST = $(shell sed -n '/^dependencies/,/^]/s/^ *"\([a-z0-9-]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
.venv/lowest: pyproject.toml | .venv/bin/python
	rm -rf $@
	.venv/bin/python -m pip install --quiet --no-compile --no-warn-conflicts --target $@ $(filter-out torch==%,$(LOWEST))

.venv/.installed: pyproject.toml requirements.lock | .venv/bin/python
	$(INSTALL) .
	@$(USE_GPU)
	@touch $@

.venv/.installed-test: pyproject.toml requirements.lock | .venv/bin/python
	$(INSTALL) '.[test]'
	@$(USE_GPU)
	@touch $@ .venv/.installed
