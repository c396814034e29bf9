PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PROVIDE := $(BIN)/python -m scripts.provide
MAKEFLAGS += --no-print-directory
# With it, each of pytest's processes would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help up down logs test lint test-unit test-integration test-e2e test-engines test-kubernetes images bench format lock

help: ## List these targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "  make %-18s%s\n", $$1, $$2}'

$(READY): pyproject.toml requirements-dev.lock
	@sh scripts/make-venv.sh "$(PYTHON)"
	@touch $@

up: $(READY) ## Set up, start the worker, and wait until it is ready
	@$(BIN)/python -m scripts.stack up

down: $(READY) ## Let open requests finish, and stop the worker
	@$(BIN)/python -m scripts.stack down

logs: $(READY) ## Follow the worker's and the engine's output
	@$(BIN)/python -m scripts.stack logs

# The containers come last. Together they get one share of the CPU, and would starve beside the
# many processes of the integration tests.
test: $(READY) ## Run every check
	@$(MAKE) --jobs 4 --output-sync lint images test-unit test-integration
	@$(MAKE) test-e2e

lint: $(READY) ## Check style, types, imports and the generated files
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python -m scripts.generate --check

test-unit: $(READY) ## Test the rules
	@$(PROVIDE) redis-server -- pytest -n 2 --dist worksteal tests/unit $(ARGS)

# These two use more processes than there are cores, because their tests mostly wait.
test-integration: $(READY) ## Test the services with a real Redis
	@$(PROVIDE) redis-server chromium nginx minio -- pytest -n 6 --dist worksteal tests/integration $(ARGS)

test-e2e: $(READY) ## Test the containers, the real engine and the packages
	@$(PROVIDE) redis-server -- pytest -n 4 --dist loadgroup --no-loadscope-reorder -rs tests/e2e $(ARGS)

test-engines: $(READY) ## Test real vLLM, and the ComfyUI wrapper at COMFYUI_WRAPPER_URL; not in CI
	@$(PROVIDE) redis-server -- pytest -rsP --show-capture=stdout tests/engines $(ARGS)

test-kubernetes: $(READY) ## Test the Helm chart in a cluster of its own, or that of KUBECONFIG; not in CI
	@$(BIN)/pytest --exitfirst --verbose --capture=no tests/kubernetes $(ARGS)

images: $(READY) ## Fetch or build what the container tests start from
	@$(BIN)/python -m scripts.stack images

bench: $(READY) ## Measure the worker and the gateway beside their peers, and draw the README's chart
	@$(PROVIDE) redis-server wrk nginx -- python -m benchmarks.run $(ARGS)

format: $(READY) ## Fix what the linter can, and renew the generated files
	$(BIN)/python -m scripts.generate
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

LOCK := $(BIN)/uv pip compile --quiet --system-certs --universal --python-version 3.10 \
	--custom-compile-command "make lock" --no-annotate pyproject.toml

# Two files, because `vastai`, which the tests need, pins libraries that the images share.
lock: $(READY) ## Pin versions after a change to pyproject.toml; ARGS=--upgrade renews them
	$(LOCK) $(ARGS) --output-file images/requirements.lock --extra otel --extra s3
	$(LOCK) $(ARGS) --output-file requirements-dev.lock --all-extras --group dev
