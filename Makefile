PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

MODEL ?= distilbert/distilgpt2
DEMO := examples/finetune.py --model $(MODEL) --out runs/demo $(if $(DATA),--data "$(DATA)")

.PHONY: test lint demo benchmark soak

test: $(VENV)/.ready
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On the CPU, so that it needs no second GPU.
demo: export CUDA_VISIBLE_DEVICES =
demo: $(VENV)/.ready
	rm -rf runs/demo
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 --max-restarts 1 $(DEMO) --plugin zero3 --steps 20
	$(BIN)/python $(DEMO) --plugin ddp --steps 30

benchmark: $(VENV)/.ready
	$(BIN)/python -m benchmarks.checkpoint $(ARGS)
	$(BIN)/python -m benchmarks.background $(ARGS)
	$(BIN)/python -m benchmarks.step $(ARGS)
	$(BIN)/python -m benchmarks.offload

soak: $(VENV)/.ready
	$(BIN)/python -m benchmarks.soak $(ARGS)

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
