PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-quick test-tts lint bench

demo: .venv/examples.ready
	$(BIN)/python examples/quickstart.py

test: .venv/dev.ready
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-quick: .venv/dev.ready
	$(BIN)/python -m pytest -n 2 -m "not slow and not tts"

test-tts: .venv/dev.ready
	PYTHON=$(PYTHON) bash tests/tts/setup.sh
	$(BIN)/python -m pytest -m tts tests/tts

lint: .venv/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/examples.ready
	PYTHON=$(PYTHON) bash benchmarks/setup.sh
	$(BIN)/python benchmarks/run.py

# torch is pinned in the same command as the extras, or one of them could pull in another build.
.venv/%.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@
