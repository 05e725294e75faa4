# Each target installs what it needs into .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install --quiet
KIT := .gpu-kit
DEVICE ?= cuda
REPORT ?= reports
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test lint test-slow test-cluster test-vendor test-vision test-oldest test-gpu gpu-kit soak soak-hosts bench bench-hosts bench-gpu docs

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev $(VENV)/.timm
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/.dev $(VENV)/.timm
	$(BIN)/pip install --quiet --no-deps pytorch_optimizer==4.1.1 schedulefree==1.4.1 einops
	$(BIN)/pip install --quiet ipykernel nbclient
	$(BIN)/pytest -n 2 --dist loadfile -m 'slow and not cluster'

# Needs root, on Debian or Ubuntu. QUICK=1 leaves out the long ones.
test-cluster: $(VENV)/.dev
	tests/cluster/install
	$(BIN)/pytest $(if $(QUICK),-m 'cluster and not slow' tests/cluster,-m cluster)

test-vendor: $(VENV)/.dev $(VENV)/.bench
	PYTHON=$(PYTHON) tests/launchers/install-vendors
	$(BIN)/pytest -m vendor -rs

# In an environment of its own, since torchvision needs the very PyTorch that it was built for.
test-vision: $(VENV)-vision/.ready
	$(VENV)-vision/bin/pytest -m vision tests/sweeps/test_vision_sweep.py tests/sweeps/test_code_for_ddp.py tests/examples/test_vision_examples.py

# On the lowest version of each dependency that pyproject.toml allows. That TRL has only Triton kernels for GRPO.
test-oldest: $(VENV)-oldest/.ready
	TRITON_INTERPRET=1 PATH=$(abspath $(VENV)-oldest/bin):$$PATH pytest -n 2 --dist loadfile

# These two use $(PYTHON) as it is, and need no network once gpu-kit has run. See docs/gpus.md.
test-gpu bench-gpu: | $(KIT)/.ready
	PYTHON=$(PYTHON) tests/gpu/run $(@:-gpu=) $(DEVICE) $(REPORT)

gpu-kit $(KIT)/.ready:
	rm -rf $(KIT)
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target $(KIT) --only-binary :all: \
		--platform any --python-version 3.11 --requirement tests/gpu/kit.txt
	touch $(KIT)/.ready

soak: $(VENV)/.dev
	$(BIN)/python benchmarks/soak.py

# These two need root, for their network namespaces.
soak-hosts: $(VENV)/.dev
	for job in step sharded transformers lightning accelerate; do $(BIN)/python benchmarks/elastic/soak.py $$job || exit; done

bench-hosts: $(VENV)/.dev
	$(BIN)/pip install --quiet torchft==0.2.0 opentelemetry-sdk==1.39.0
	$(BIN)/python benchmarks/elastic/faults.py

# AGAINST=<commit> races this checkout against that commit instead, in a few minutes.
ifdef AGAINST
bench: $(VENV)/.demo
	$(BIN)/python benchmarks/steps.py mlp encoder alone --only DDP 'Plain loop' --against $(AGAINST)
else
bench: $(VENV)/.bench
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/meetings.py
	$(BIN)/python benchmarks/checks.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/scaler.py
	$(BIN)/python benchmarks/data.py
	$(BIN)/python benchmarks/feeding.py
	$(BIN)/python benchmarks/hf_trainer.py
	$(BIN)/python benchmarks/frameworks.py
	$(BIN)/python benchmarks/sharding.py
	$(BIN)/python benchmarks/links.py
	$(BIN)/samestep launch -n 2 benchmarks/balance.py
	$(BIN)/python benchmarks/elastic/overhead.py
endif

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# torch comes first, because DeepSpeed's build looks for it.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

# timm asks for torchvision, which its optimizers and schedulers do not need.
$(VENV)/.timm: $(VENV)/.torch
	$(BIN)/pip install --quiet --no-deps timm==1.0.32
	touch $@

$(VENV)-vision/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 timm==1.0.32 hypothesis pytest pytest-timeout --editable ".[hf]" \
		datasets lightly open_clip_torch sentence-transformers vector-quantize-pytorch
	touch $@

# With uv, since this PyTorch comes with gigabytes of CUDA.
$(VENV)-oldest/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	sed -n '/^dependencies/,/^docs/p' $< | grep -oE '[A-Za-z0-9.-]+>=[0-9.]+' | sed 's/>=/==/' > $(@D)/oldest.txt
	$(@D)/bin/uv pip install --quiet --python $(@D) --constraint $(@D)/oldest.txt --editable ".[test]"
	$(@D)/bin/uv pip install --quiet --python $(@D) --no-deps timm==1.0.32
	touch $@

$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable ".[$*]"
	touch $@
