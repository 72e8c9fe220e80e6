PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/installed-core
	$(BIN)/vlm-data demo

test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench .venv/installed-swift
	$(BIN)/python benchmarks/throughput.py $(WORKLOADS) --swift .venv/swift/bin/python

# ms-swift pins an older transformers, so it has an environment of its own, with the same torch.
.venv/installed-swift: .venv/installed-core
	$(PYTHON) -m venv .venv/swift
	.venv/swift/bin/python -m pip install --quiet ms-swift qwen-vl-utils psutil \
		$$($(BIN)/python -m pip freeze | grep -E '^torch(vision)?==')
	touch $@

.venv/installed-core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/installed-%: .venv/installed-core
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@
