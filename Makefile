PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-quick test-gpu test-tts lint docs bench

demo: .venv/examples.ready
	$(BIN)/python examples/quickstart.py

# Three workers keep two cores busy while tests wait for processes and timers.
# Ordered by their number of tests, the files with a few long ones would come last and leave a core idle.
test: .venv/dev.ready
	$(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder

test-quick: .venv/dev.ready
	$(BIN)/python -m pytest -n 2 -m "not slow and not tts"

# It installs and downloads nothing: PYTHON must have a CUDA build of torch, this project's dependencies, pytest,
# transformers and peft. The table is printed even if a test has failed.
test-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'This torch sees no GPU.')"
	TEST_DEVICE=cuda $(PYTHON) -m pytest tests/test_gpu.py tests/device/checks.py; status=$$?; \
	$(PYTHON) benchmarks/run.py --device cuda --no-peers --rounds 2 --only chat classes seq2seq resnet mlp && exit $$status

test-tts: .venv/dev.ready
	PYTHON=$(PYTHON) bash tests/tts/setup.sh
	$(BIN)/python -m pytest -m tts tests/tts

lint: .venv/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/dev.ready
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: .venv/dev.ready
	PYTHON=$(PYTHON) bash benchmarks/setup.sh
	$(BIN)/python benchmarks/run.py

# torch is pinned in the same command as the extras, or one of them could pull in another build.
.venv/%.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@
