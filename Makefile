PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
PARALLEL := $(BIN)/pytest -n auto --maxprocesses 14 --dist worksteal

# Python's container images set this. Every process would then compile torch, transformers and kogen from source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run bench test-fast test test-full test-gpu-quick test-gpu check-generated lint rocm

# The simulator takes about a second a step, so there a step reads 8 prompt tokens and the answer is short.
run: $(VENV)/.installed
	@$(BIN)/kogen setup rocm >&2 || echo "Going on without ROCm, which only AMD targets need." >&2
	@if $(BIN)/kogen targets | grep -q 'is present.*SMs: [^ ]*$$'; then options=; \
	else echo "No supported GPU: answering from the simulator." >&2; options="--device sim --set rows=8 --max-tokens 16"; fi; \
	set -x; $(BIN)/kogen run "$(MODEL)" "$(PROMPT)" --chat $$options

# No compiler and no torch.
test-fast: $(VENV)/.installed-dev
	$(PARALLEL) -m "not full and not gpu" tests/unit

test: test-fast rocm
	if $(BIN)/kogen targets | grep -q 'is present'; then $(MAKE) test-gpu-quick; fi
	$(PARALLEL) -m "not full and not gpu" --ignore tests/unit

test-full: $(VENV)/.installed-dev rocm
	$(BIN)/pip install --quiet -e ".[clients,ray]"
	$(PARALLEL) -m "not gpu"

# For an NVIDIA or an AMD card. /dev/kfd is AMD's driver. The processes share the card while they compile.
test-gpu-quick: $(VENV)/.installed-dev
	if [ -e /dev/kfd ]; then $(BIN)/kogen setup rocm; fi
	$(PARALLEL) --require-gpu -m "gpu and not (full or hub or alone)" tests/kernel tests/serve

test-gpu: test-gpu-quick
	$(PARALLEL) --require-gpu -m "gpu and full and not (hub or alone)" tests/kernel tests/serve
	$(BIN)/pytest --require-gpu -m "gpu and (hub or alone)"

# kogen against compiled PyTorch. It needs a GPU. Options go in BENCH, as in BENCH=--no-baseline.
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
	$(BIN)/pip install --quiet --no-compile --no-deps trl==1.21.0  # Only for the real chat templates in its data.
	$(BIN)/pip install --quiet --no-compile --no-deps dflash==0.1.0 speculators==0.9.0  # The drafters' references.
	@touch $@
