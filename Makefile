# Each target sets up what it needs. `make test PYTHON=python3.12` picks the interpreter for a new .venv.
PYTHON ?= python3
BIN = .venv/bin
LOCAL = $(BIN)/python examples/local_ray.py
# Pinned so that the figures can be repeated. The package itself takes torch 2.3 or later, or none.
TORCH = torch==2.13.0
SEAWEED = .tools/seaweedfs/bin/weed
AZURITE = .tools/azurite/node_modules/.bin/azurite-blob

# Many images set this. Each process that a test starts would then compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-fast test-extra test-frameworks test-windows demo lint soak soak-frameworks bench compat compat-ray compat-short install-check docs-check

# One process takes all the tests that start Ray, so only one cluster runs at a time.
test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist loadgroup

# No cluster, no browser and no fresh process that imports torch.
test-fast: .venv/dev
	$(BIN)/pytest -q -m 'not soak and not extra and not docs and not slow' -k 'not on_ray' -n 2 --dist worksteal

test-frameworks: .venv-frameworks/ready
	.venv-frameworks/bin/pytest -q tests/frameworks $(ONLY)

test-extra: .venv/dev $(AZURITE)
	$(BIN)/pytest -q -m extra $(ONLY)

# The tests that need neither Ray nor torch, on a Windows Python under Wine.
WINDOWS_TESTS = tests/storage tests/checkpoint tests/experiment tests/driver/test_file_syncer.py \
	tests/trial/test_loop.py tests/trial/test_loop_slips.py tests/trial/test_large_folder.py \
	tests/search/test_journal.py tests/search/test_stored_journal.py tests/audit \
	--ignore-glob='*_on_ray.py' --ignore=tests/audit/test_page.py --ignore=tests/audit/test_object_store.py
test-windows: .tools/windows/ready
	tests/windows/python.sh .tools/windows -m pytest -q $(WINDOWS_TESTS) $(ONLY)

demo: .venv/demo
	$(LOCAL) $(BIN)/python examples/demo.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs-check: .venv/dev
	$(BIN)/pytest -q -m docs

soak: .venv/dev $(SEAWEED) $(AZURITE)
	$(BIN)/pytest -q -m soak -rP

soak-frameworks: .venv-frameworks/ready
	.venv-frameworks/bin/pytest -q -m soak tests/frameworks

bench: .venv/bench
	$(LOCAL) $(BIN)/python -m benchmarks.run_all $(ONLY)

# Beyond compat-ray: the oldest pyarrow, the oldest torch and NumPy, and the oldest Ray with nothing else pinned.
# Last, that Ray's stored searches, which it cannot read with the oldest pyarrow.
compat: compat-ray .venv-oldest-torch/ready .venv-unpinned/ready .venv-stored/ready
	.venv-oldest/bin/pytest -q -m 'not soak' tests/storage tests/checkpoint -k 'not gcs and not azure and not s3fs'
	.venv-oldest-torch/bin/pytest -q -m 'not soak and not extra and not slow' -k 'not on_ray' \
		tests/state tests/devices tests/trial/test_loop_slips.py tests/trial/test_reused_worker.py
	.venv-unpinned/bin/pytest -q tests/driver/test_suggester.py tests/cluster/test_seed_and_growth_on_ray.py
	.venv-stored/bin/pytest -q -m 'not soak' tests/frozen

# The fault tests on the oldest and the newest Ray, then checkpoints written under each opened under the other.
FAULT_TESTS = -m 'not soak' tests/cluster tests/driver tests/trial tests/compat tests/frozen
compat-ray: .venv-oldest/ready .venv-newest/ready
	.venv-oldest/bin/pytest -q $(FAULT_TESTS) $(ONLY)
	.venv-newest/bin/pytest -q $(FAULT_TESTS) $(ONLY)
	.venv-oldest/bin/python examples/local_ray.py .venv-oldest/bin/python -m tests.compat.exchange .venv-newest/bin/python

compat-short:
	$(MAKE) compat-ray ONLY="-k 'not on_ray or being_reused or killed_early or with_loop or pbt'"

install-check: .venv/dev
	$(LOCAL) $(BIN)/python -m tests.compat.install $(TORCH)

.venv/demo: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e '.[demo]'
	touch $@

.venv/dev: .venv/demo
	$(BIN)/pip install -q $(TORCH) -e '.[dev]'
	touch $@

.venv/bench: .venv/dev
	$(BIN)/pip install -q $(TORCH) matplotlib transformers
	touch $@

.venv-frameworks/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH) -e '.[frameworks]'
	touch $@

# The lowest versions that pyproject.toml admits, and the ConfigSpace that this Ray's own TuneBOHB needs.
OLDEST_RAY = 'ray[tune]==2.44.0'
OLDEST = $(OLDEST_RAY) jiter==0.5.0 numpy==1.25.0 pyarrow==10.0.1 'ConfigSpace<1'
OLDEST_PYTHON ?= $(PYTHON)
NEWEST_PYTHON ?= $(PYTHON)
.venv-oldest/ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(OLDEST) pytest pytest-timeout 'moto[server]' -e .
	touch $@

# From conda-forge, since PyPI's build of this torch brings gigabytes of CUDA.
.venv-oldest-torch/ready: pyproject.toml
	rm -rf $(@D)
	micromamba create -y -q -p $(CURDIR)/$(@D) -c conda-forge python=3.10 pip 'pytorch=2.3.0=cpu_generic*'
	$(@D)/bin/pip install -q $(OLDEST) pytest pytest-timeout safetensors -e .
	touch $@

.venv-unpinned/ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install -q $(OLDEST_RAY) pytest pytest-timeout -e .
	touch $@

# The pins that docs/install.md gives for this Ray's TuneBOHB.
.venv-stored/ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(OLDEST_RAY) 'ConfigSpace<1' 'numpy<2' 'pyarrow<26' pytest pytest-timeout -e .
	touch $@

.venv-newest/ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --upgrade 'ray[tune]' pytest pytest-timeout 'moto[server]' -e .
	touch $@

# Later releases need Node.js 22. The tests start it with its telemetry off.
$(AZURITE):
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix .tools/azurite azurite@3.35.0

.tools/windows/ready: tests/windows/set_up.sh
	tests/windows/set_up.sh $(PYTHON) $(@D)
	touch $@

$(SEAWEED):
	micromamba create -y -q -p $(CURDIR)/.tools/seaweedfs -c conda-forge seaweedfs
