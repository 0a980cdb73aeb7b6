# Each target sets up what it needs, in virtual environments inside this folder.

.PHONY: demo detr detr-tiles perf docker-build docker-run test test-quick test-gpu test-sanitizer \
	test-dali test-deploy test-install test-jobs test-reference lint format kernels bench bench-model \
	chart clean

PYTHON ?= $(shell for python in python3 python3.12 python3.11 python3.10; do \
	$$python -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))' 2>/dev/null \
	&& echo $$python && break; done)

# cu13 needs driver 580 and compute capability 7.5. Set GPU_EXTRA to nothing for a CPU-only install.
ifeq ($(origin GPU_EXTRA),undefined)
GPU_EXTRA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader \
	2>/dev/null | awk -F, '/^[0-9]/ { print (int($$1) >= 580 && $$2 >= 7.5 ? "cu13" : "cu12"); exit }')
endif

# A folder's name reaches the commands through the environment, so nothing in it is expanded.
override IMAGES := $(value IMAGES)
export IMAGES

CUDA ?= 12
compose = docker compose --file docker/compose.yaml

comma := ,
ONNX_EXTRA := onnx$(GPU_EXTRA:%=-%)
VENV := .venv$(GPU_EXTRA:%=-%)
BIN := $(VENV)/bin
needs_gpu = $(if $(GPU_EXTRA),,$(error `make $(MAKECMDGOALS)` needs a GPU))
new_venv = $(or $(PYTHON),$(error Python 3.10 to 3.12 is needed: name it with PYTHON=)) -m venv $(@D)

# uv is several times as fast as pip, but does not read pip's configuration of another index.
INSTALLER ?= $(if $(findstring .index-url=,$(shell $(PYTHON) -m pip config list 2>/dev/null)),pip,uv)
pip_install = $(@D)/bin/python -m pip install --quiet --disable-pip-version-check
uv_install = $(@D)/bin/uv pip install --quiet --system-certs --python $(@D)
install = $($(INSTALLER)_install)
get_installer = $(if $(filter uv,$(INSTALLER)),$(pip_install) 'uv>=0.13')

# uv compiles no bytecode, so the first import of a module has to keep it for the later ones.
unexport PYTHONDONTWRITEBYTECODE

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py --images="$$IMAGES"

detr: .venv-detr/installed
	$(<D)/bin/python examples/detr/run.py --images="$$IMAGES"
	$(<D)/bin/python examples/detr/check.py --most=3

detr-tiles: .venv-detr/installed
	$(<D)/bin/python examples/detr/tiles.py --images="$$IMAGES" $(if $(TILE_SIZE),--tile-size=$(TILE_SIZE))
	$(<D)/bin/python examples/detr/check_crops.py

perf: $(VENV)/installed-perf
	$(if $(IMAGES),,$(BIN)/python examples/demo.py)
	$(BIN)/triton-letterbox perf --out=demo/perf $(PERF_FLAGS) -- "$${IMAGES:-demo/pictures/wide.jpg}"

docker-build:
	CUDA=$(CUDA) $(compose) build

docker-run:
	CUDA=$(CUDA) $(compose) up --build

test: $(VENV)/installed-dev
	$(BIN)/pytest -n auto -m 'not alone and not sanitizer'
	$(BIN)/pytest -m alone

test-quick: $(VENV)/installed-dev
	$(BIN)/pytest -n auto -m 'not slow and not alone'

test-gpu: $(VENV)/installed-dev
	$(needs_gpu)
	$(BIN)/pytest -n auto -m '(gpu or served) and not alone and not sanitizer'
	$(BIN)/pytest -m alone

test-sanitizer: $(VENV)/installed-dev
	$(needs_gpu)
	$(BIN)/pytest -m sanitizer

test-dali: .venv-cuda/installed
	$(<D)/bin/pytest tests/pipeline/test_dali.py

test-reference: .venv-reference/installed
	OMP_NUM_THREADS=1 $(<D)/bin/pytest -n auto tests/reference tests/test_benchmarks.py::TestViews

test-jobs: .venv-jobs/installed
	$(<D)/bin/pytest tests/jobs

test-deploy: $(VENV)/installed-deploy
	$(BIN)/pytest tests/container

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

kernels: .venv-cuda/installed
	$(<D)/bin/python tools/compile_kernels.py

test-install: $(VENV)/installed
	tools/test-install $(BIN)/python

bench: $(VENV)/installed-dali
	$(BIN)/python -m benchmarks -- "$${IMAGES:?name a folder of photographs with IMAGES=}"

bench-model: .venv-reference/installed
	$(needs_gpu)
	$(<D)/bin/python -m benchmarks --parts model predict --model="$$($(<D)/bin/python \
		-m tests.reference.exports yolo11n imgsz=640 dynamic=True quantize=16 simplify=True)" \
		-- "$${IMAGES:?name a folder of photographs with IMAGES=}"

chart: $(VENV)/installed-plot
	$(BIN)/python tools/chart.py

clean:
	rm -rf .venv .venv-cu12 .venv-cu13 .venv-cuda .venv-detr .venv-jobs .venv-reference demo dist

$(VENV)/installed: pyproject.toml
	$(new_venv)
	$(get_installer)
	$(install) --editable '.[server$(GPU_EXTRA:%=$(comma)%)]'
	touch $@

$(VENV)/installed-plot: $(VENV)/installed
	$(install) --editable '.[server,plot]'
	touch $@

# This wheel has the last perf_analyzer that runs on glibc 2.35.
$(VENV)/installed-perf: $(VENV)/installed-plot
	$(install) --upgrade --no-deps --target $(VENV)/perf_analyzer tritonclient==2.51.0
	touch $@

# Without a GPU, nvImageCodec comes without CUDA, for the tests that call its CPU decoders.
# The copy of numpy 2 is for the test in which the model refuses it.
$(VENV)/installed-dev: $(VENV)/installed-perf tests/client/datasets/requirements.txt
	$(install) --editable '.[server,dev,$(ONNX_EXTRA)]' -r tests/client/datasets/requirements.txt \
		$(if $(GPU_EXTRA),,'nvidia-nvimgcodec-cu13>=0.9,<0.10')
	$(install) --upgrade --no-deps --target $(VENV)/numpy2 'numpy>=2'
	touch $@

$(VENV)/installed-deploy: $(VENV)/installed-dev tests/container/requirements.txt
	$(install) -r tests/container/requirements.txt
	touch $@

$(VENV)/installed-dali: $(VENV)/installed-perf
	$(needs_gpu)
	$(install) 'nvidia-dali-cuda$(GPU_EXTRA:cu%=%)0>=2.4' 'numpy<2'
	touch $@

# CUDA's libraries, for checks that need no GPU: NVRTC compiles, and DALI has CPU operators.
# Without the extra `server`, this is also where the library is tested on numpy 2.
.venv-cuda/installed: pyproject.toml
	$(new_venv)
	$(get_installer)
	$(install) --editable '.[cu13,dev]' 'nvidia-dali-cuda130>=2.4'
	touch $@

# Ultralytics, Transformers, timm and PyTorch take about 6 GB, so they are kept apart.
.venv-reference/installed: pyproject.toml tests/reference/requirements.txt
	$(new_venv)
	$(get_installer)
	$(install) --editable '.[server,dev,$(ONNX_EXTRA)]' -r tests/reference/requirements.txt
	$(install) --no-deps sahi==0.12.8
	$(install) --upgrade --no-deps --target $(@D)/perf_analyzer tritonclient==2.51.0
	touch $@

# Ray, PyTorch and the clients of object stores, with SeaweedFS as a real S3 server. There is no
# Triton here, which shows that `run` needs none.
.venv-jobs/installed: pyproject.toml tests/jobs/requirements.txt
	$(new_venv)
	$(get_installer)
	$(install) --editable '.[dev,ray,$(ONNX_EXTRA)]' -r tests/jobs/requirements.txt
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D)/seaweedfs --channel conda-forge seaweedfs
	touch $@

# One install, so that pip picks a PyTorch for the same CUDA as the GPU extra.
.venv-detr/installed: pyproject.toml examples/detr/requirements.txt
	$(new_venv)
	$(pip_install) --editable '.[server,$(ONNX_EXTRA)]' -r examples/detr/requirements.txt
	touch $@
