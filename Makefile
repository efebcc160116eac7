PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test install gpu-check

demo: .venv/.installed
	$(BIN)/robustvit demo

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

install: .venv/.installed

# Offline, in .venv or else the active environment.
# TARGET and SURROGATES may be local weights: FILE::arch=NAME.
TARGET ?= deit-small
SURROGATES ?= vit-small resnet50
gpu-check: PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
gpu-check:
	@test -d "$(DATA)" || { echo "Give labelled photographs: make gpu-check DATA=DIR"; exit 1; }
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No CUDA device.")'
	timeout 240 $(PYTHON) -m pytest -q -m gpu tests/backends
	timeout 60 $(PYTHON) benchmarks/training_step.py --no-compile
	timeout 600 $(PYTHON) benchmarks/versus_peers.py --data $(DATA) --target $(TARGET) --minutes 8 \
		--suite whitebox --suite blackbox-query --suite blackbox-transfer --photographs 64 \
		$(addprefix --surrogate ,$(SURROGATES))

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# torchattacks pins a version of requests that would break the hub client. The other two ask for
# much that the tests do not use.
.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps torchattacks==3.5.1 robustbench==1.1.1 imagecorruptions-imaug
	touch $@
