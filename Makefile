PYTHON ?= python3
DOCKER ?= docker
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' trainer/__init__.py)
IMAGE ?= dreamfleet
TAG ?= $(VERSION)

GPU_TEST_PROCESSES ?= 6

BIN := .venv/bin
INSTALLED := .venv/installed
# What test-cluster and test-image keep between runs: servers, the base image, built layers.
export TEST_CACHE ?= /var/cache/dreamfleet

.PHONY: help install demo test test-families lint test-gpu test-cluster test-image image push

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s%s\n", $$1, $$2 }' Makefile

install: $(INSTALLED) ## create .venv from the pinned versions

$(INSTALLED): constraints.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install ## train a miniature model from start to finish, offline
	$(BIN)/dreamfleet demo

test: install ## run the tests that need no root and no network
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not families" $(PYTEST_FLAGS)

test-families: install ## run the same kinds of test on every other model family, and the slowest others
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m families $(PYTEST_FLAGS)

lint: install ## check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: install ## test the fast paths, and several ranks over NCCL (one GPU is enough)
	TESTS_USE_GPU=1 $(BIN)/pytest --numprocesses $(GPU_TEST_PROCESSES) --dist worksteal tests/gpu $(PYTEST_FLAGS)

test-cluster: install ## test on real Slurm, MPI and MinIO (installs them: run as root on a spare Debian 12)
	.ci/with-tools cluster $(BIN)/pytest tests/cluster $(PYTEST_FLAGS)

test-image: install ## build the image and test it on real Docker and Kubernetes (likewise)
	.ci/with-tools image tests/image/run $(PYTEST_FLAGS)

image: ## build the container image; BUILD_FLAGS goes to `docker build`
	DOCKER_BUILDKIT=1 $(DOCKER) build --platform linux/amd64 --tag $(IMAGE):$(TAG) --tag $(IMAGE):latest \
		--build-arg VERSION=$(VERSION) --build-arg REVISION=$$(git rev-parse HEAD 2>/dev/null) $(BUILD_FLAGS) .

ifneq ($(filter push,$(MAKECMDGOALS)),)
ifndef REGISTRY
$(error Say where to push: make push REGISTRY=registry.example.com/team)
endif
endif

push: image ## build the image and publish it: make push REGISTRY=registry.example.com/team
	$(DOCKER) tag $(IMAGE):$(TAG) $(REGISTRY)/$(IMAGE):$(TAG)
	$(DOCKER) push $(REGISTRY)/$(IMAGE):$(TAG)
