PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
FACTORY := $(VENV)/llamafactory
VERL := $(VENV)/verl
QUICK := tests/api tests/scheduler tests/sampling tests/layers tests/training tests/models/test_parity.py tests/core/test_updates.py
BUILDS := tests/kernels/test_gpu_builds.py
VERL_GRPO := tests/verl_plugin/test_verl_grpo.py
PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
# In the environment of a rule's prerequisite. The main one's packages announce plugins that their older releases lack.
OWN_PYTEST = OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(<D)/bin/python -m pytest -p pytest_timeout -p no:cacheprovider

# Python compiles the few modules that are imported sooner than pip compiles them all, if it may keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-runs test-builds test-quick test-llamafactory test-verl test-verl-grpo lint

demo: $(VENV)/.demo
	$(BIN)/python examples/grpo.py

# xdist would leave the files with the fewest tests for last, and those take the longest.
test test-runs: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(IGNORE)

# CI runs `test` in two parts. Compiling has no deadlines, so it can make do with the time that the rest spends waiting.
test-runs: IGNORE := --ignore $(BUILDS)
test-builds: $(INSTALLED)
	OMP_NUM_THREADS=1 nice -n 5 $(BIN)/python -m pytest -p no:cacheprovider $(BUILDS)

test-quick: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile -m "not hub" $(QUICK)

test-llamafactory: $(FACTORY)/.installed
	$(OWN_PYTEST) tests/llama_factory

test-verl: $(VERL)/.installed
	$(OWN_PYTEST) tests/verl_plugin --ignore $(VERL_GRPO)

# Not in CI, because verl's entry point takes minutes to start its processes.
test-verl-grpo: $(VERL)/.installed
	$(OWN_PYTEST) $(VERL_GRPO)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each stamp is written last, so an install that was interrupted runs again.
$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile --editable ".[examples]"
	touch $@

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile --editable ".[examples,server,test]"
	touch $@

# LLaMA-Factory and verl each pin an old transformers. Their environments hold what they pin, and find the rest, above
# all torch and pip, in the main one. The main one's `kernels` would break the old transformers, hence that extra.
# verl needs no TRL, but fails on the main one's. Without verl's own bound on transformers, pip searches for many minutes.
$(VERL)/.installed: BOUNDS := "transformers<5.11" "trl<1"
$(FACTORY)/.installed $(VERL)/.installed: $(VENV)/%/.installed: $(INSTALLED)
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python $(PACKAGES) > "$$($(@D)/bin/python $(PACKAGES))/main.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts \
		--editable ".[$*]" "transformers[kernels]" $(BOUNDS)
	touch $@
