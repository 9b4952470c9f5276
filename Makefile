PY := .venv/bin/python

.PHONY: setup train test lint wheel lock

# Builds .venv with every extra, unless it is up to date. PYTHON=path chooses the interpreter.
setup:
	@bash scripts/setup.sh

# make train ARGS="--epsilon=2 --rounds=50"
train: setup
	@$(PY) bin/train.py $(ARGS)

# One process for each core, up to four. make test ARGS="tests/privacy -k noise -n0"
test: setup
	@$(PY) -m compileall -q tff_adaptive
	$(PY) -m pytest -n $$(nproc) --maxprocesses=4 --dist=worksteal $(ARGS)

lint: setup
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy
	.venv/bin/lint-imports

# Writes the wheel, and beside it the pinned list that installs it.
wheel: setup
	rm -f dist/tff_adaptive-*
	$(PY) -m build --quiet --no-isolation --outdir dist
	cp requirements/runtime.txt dist/

# Rewrites the pinned lists after a change of dependencies. Needs uv.
lock:
	bash scripts/lock.sh
