PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
COLOSSALAI ?= .venv-colossalai
PEERS ?= .venv-peers
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
# Most modules of torch and transformers are never imported, so each is compiled when it first is, and then kept.
INSTALL := pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

MODEL ?= distilbert/distilgpt2
MEMORY_EVERY ?= 1
DEMO := examples/finetune.py --model $(MODEL) --memory-every $(MEMORY_EVERY) --out runs/demo $(if $(DATA),--data "$(DATA)")

.PHONY: test test-slow test-all test-gpu test-colossalai lint demo benchmark soak faults

test: $(VENV)/.ready
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.ready $(VENV)/azurite
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow

# It installs nothing, so that it runs on a machine without a network. Without an environment, it uses PYTHON as it is.
test-gpu: AS_IT_IS := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
test-gpu:
	$(AS_IT_IS) -m tests.devices $(ARGS)
	$(AS_IT_IS) -m benchmarks.device

test-colossalai: $(VENV)/.ready $(COLOSSALAI)/.ready
	MAIN_PYTHON=$(BIN)/python $(COLOSSALAI)/bin/pytest tests/colossalai/suite.py $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On the CPU, so that it needs no second GPU.
demo: export CUDA_VISIBLE_DEVICES =
demo: $(VENV)/.ready
	rm -rf runs/demo
	OMP_NUM_THREADS=1 $(BIN)/python examples/kill_a_rank.py "step 14/" \
		$(BIN)/booster run --standalone --nproc-per-node 2 $(DEMO) --plugin zero3 --steps 20
	$(BIN)/python $(DEMO) --plugin ddp --steps 30

benchmark: $(VENV)/.ready $(COLOSSALAI)/.ready $(PEERS)/.ready
	$(BIN)/python -m benchmarks --colossalai $(COLOSSALAI)/bin/python --peers $(PEERS)/bin/python $(ARGS)

soak: $(VENV)/.ready
	$(BIN)/python -m benchmarks.soak $(ARGS)

faults: $(VENV)/.ready
	$(BIN)/python -m benchmarks.faults $(ARGS)

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/$(INSTALL) "$(TORCH)"
	$(BIN)/$(INSTALL) --editable ".[dev]"
	$(BIN)/$(INSTALL) --no-deps timm  # The tests use only its optimizers, which need no torchvision.
	$(BIN)/python -c "import booster.cli.commands, peft, torch._dynamo"
	touch $@

# Microsoft's emulator of Azure's storage. Without npm, its tests are skipped.
$(VENV)/azurite: | $(VENV)/.ready
	if command -v npm; then npm install --silent --ignore-scripts --prefix $@ azurite@3.35.0; fi

# ColossalAI needs an older transformers. Its pin on torch is passed over, as its CPU paths work with ours.
$(COLOSSALAI)/.ready: pyproject.toml
	$(PYTHON) -m venv $(COLOSSALAI)
	$(COLOSSALAI)/bin/$(INSTALL) "$(TORCH)" wheel transformers==4.51.3 peft==0.13.2 einops pytest pytest-timeout hypothesis
	$(COLOSSALAI)/bin/$(INSTALL) --no-deps --no-build-isolation colossalai==0.5.0
	$(COLOSSALAI)/bin/$(INSTALL) --no-deps galore_torch bitsandbytes
	$(COLOSSALAI)/bin/$(INSTALL) --editable .
	touch $@

# DLRover, for the benchmark of recovery. It sees the main environment's packages, so both use the same torch.
# Even its local master imports the k8s extra. Its launcher imports telnetlib, which Python 3.13 no longer has.
$(PEERS)/.ready: SITE := -c "import site; print(site.getsitepackages()[0])"
$(PEERS)/.ready: | $(VENV)/.ready
	$(BIN)/python -m venv $(PEERS)
	$(BIN)/python $(SITE) > "$$($(PEERS)/bin/python $(SITE))/main.pth"
	$(PEERS)/bin/$(INSTALL) "dlrover[k8s]==0.6.1" "standard-telnetlib; python_version >= '3.13'"
	touch $@
