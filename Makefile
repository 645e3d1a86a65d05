PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?

.PHONY: run bench test test-full test-gpu check-generated lint rocm

# The simulator takes about a second a step, so there a step reads 8 prompt tokens and the answer is short.
run: $(VENV)/.installed
	@$(BIN)/kogen setup rocm >&2 || echo "Going on without ROCm, which only AMD targets need." >&2
	@if $(BIN)/kogen targets | grep -q 'is present.*SMs: [^ ]*$$'; then options=; \
	else echo "No supported GPU: answering from the simulator." >&2; options="--device sim --set rows=8 --max-tokens 16"; fi; \
	set -x; $(BIN)/kogen run "$(MODEL)" "$(PROMPT)" --chat $$options

test: $(VENV)/.installed-dev rocm
	if $(BIN)/kogen targets | grep -q 'is present'; then $(BIN)/pytest -q -m "gpu and not full"; fi
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m "not full and not gpu"

test-full: $(VENV)/.installed-dev rocm
	$(BIN)/pip install --quiet -e ".[ray]"
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m "not gpu"

# For an NVIDIA or an AMD card. /dev/kfd is AMD's driver.
test-gpu: $(VENV)/.installed-dev
	if [ -e /dev/kfd ]; then $(BIN)/kogen setup rocm; fi
	$(BIN)/pytest -m gpu --require-gpu

# The table of docs/figures.md. It needs a GPU. Options go in BENCH, as in BENCH=--no-baseline.
bench: $(VENV)/.installed-dev
	@$(BIN)/python -m benchmarks $(BENCH)

# Fails if generated/ is not what the templates give now.
check-generated: $(VENV)/.installed-dev
	$(BIN)/kogen build --check
	$(BIN)/python -m tools.digests

rocm: $(VENV)/.installed-dev
	$(BIN)/kogen setup rocm

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[rocm,serve]"
	@touch $@

# Byte-compiling torch and transformers takes longer than installing them, and the tests import little of either.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile -e ".[dev,rocm]"
	@touch $@
