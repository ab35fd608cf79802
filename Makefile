# Every target sets up what it needs. ARGS goes to its last command: make test ARGS="-k stop"
BIN := .venv/bin
WORKERS ?= 4
SUITE = sh infra/test.sh -n $(WORKERS) --dist loadgroup

# Without their cached bytecode, the tests and their libraries take seconds longer to load in each worker.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo quick test coverage lint lock chaos floods bench

setup:
	@bash infra/setup.sh

demo: setup
	@$(BIN)/turnpike demo $(ARGS)

quick: setup
	TEST_EXAMPLES_SCALE=0.1 $(BIN)/pytest -q -n $(WORKERS) --dist loadfile \
		tests/inprocess tests/integration/test_turn_states.py tests/unit $(ARGS)

test: lint
	$(SUITE) --durations=30 $(ARGS)

coverage: setup
	$(SUITE) --cov $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: setup
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--generate-hashes --no-header --no-annotate -o requirements.lock --quiet $(ARGS)

chaos: setup
	@sh infra/agents.sh || [ $$? = 3 ]
	$(BIN)/python -m tests.chaos $(ARGS)

floods: setup
	$(BIN)/python -m tests.floods $(ARGS)

bench: setup
	$(BIN)/python -m bench $(ARGS)
