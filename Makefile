# Each target sets up what it needs in .venv.
#
#   make test                        lint, check types and imports, and test
#   make test-slow                   run the few slow cases that `make test` leaves out
#   make fuzz                        compare 10,000 random programs with eager PyTorch
#   make fuzz SEED=7 COUNT=1         the same for other seeds; FUZZ_ARGS=--help lists more settings
#   make fuzz-numpy                  compare 20,000 random programs with NumPy; takes the same
#   make fuzz-schedules              check 10,000 random schedules; takes SEED and SCHEDULES
#   make accuracy                    measure the vector maths at every float32; takes FUNCTIONS
#   make opinfo                      check PyTorch's own operator samples; OPINFO_ARGS=--help lists filters
#   make fuzz-sharding               check 5,000 sharded programs: symbols, segments, halos, gradients, search
#   make test-hosts                  train across two network namespaces, and then cut their link
#   make models                      check pretrained models: inference, generation, training; takes CHECKS
#   make fuzz-export                 load 2,000 mutations of exported files; takes SEED and COUNT
#   make shipping                    run exports without PyTorch, and install from a wheel and Git; takes CHECKS
#   make test-cuda                   all the CUDA tests, on the host if there is no GPU
#   make gpu                         the same on a GPU, then its benchmarks, with the Python at hand
#   make kernel-diff BASE=main       which benchmarks get other code than at a commit; takes SUITES
#   make demo                        compile a small transformer
#   make demo MODEL=<name>           compile a pretrained model from Hugging Face
#   make picture                     redraw docs/page.png; it needs Chromium
#   make bench                       race the kernel suite against the peers
#   make bench ARGS=numpy            or: sizes, contractions, models, precision, training, generation
#   make bench ARGS="models --help"  pass other arguments to benchmarks/race.py
#   make bench-ops                   race every operator against eager or NumPy; takes SEED and OPS
#   make bench-overheads             compile time, cold and warm; the cost of a call; memory; thread scaling
#   make bench-start-up              from process start to first answer, for exported models and the peers
#   make bench-generation            race `generate` against llama.cpp; GENERATION_ARGS=--help lists more
#   make bench-embeddings            race `encode` against the peers; EMBEDDINGS_ARGS=--help lists more
#   make bench-memory                file size and resident memory of an exported model, in each precision
#   make bench-passes                time and memory with each pass off; PASSES_ARGS=--help lists more
#   make bench-sharding              race two processes against DTensor and FSDP2, and plan for 512 devices

PYTHON ?= python3
MODEL =
ARGS = kernels
SEED = 1000
COUNT =
FUNCTIONS =
FUZZ_ARGS =
SCHEDULES = 10000
PASSES_ARGS =
EMBEDDINGS_ARGS =
OPINFO_ARGS =
OPS =
CHECKS =
BASE = HEAD
SUITES =

VENV := .venv
BIN := $(VENV)/bin

.PHONY: test fuzz fuzz-numpy fuzz-schedules accuracy opinfo models demo bench bench-passes
.PHONY: bench-generation
.PHONY: test-slow test-hosts fuzz-sharding bench-sharding bench-overheads bench-ops bench-embeddings
.PHONY: fuzz-export shipping bench-start-up bench-memory test-cuda gpu picture kernel-diff

# Threads that spin while they wait would take the cores from the other test processes.
# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile src again.
test: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
		-m "not slow"

test-slow: $(VENV)/dev.stamp
	$(BIN)/pytest -m slow

fuzz: $(VENV)/dev.stamp
	PYTHONPATH=tests $(BIN)/python tests/random_torch/fuzz_torch.py $(SEED) $(or $(COUNT),10000) $(FUZZ_ARGS)

fuzz-numpy: $(VENV)/dev.stamp
	PYTHONPATH=tests $(BIN)/python tests/random_graphs/fuzz_graphs.py $(SEED) $(or $(COUNT),20000) $(FUZZ_ARGS)

fuzz-schedules: $(VENV)/dev.stamp
	$(BIN)/python tests/schedule/random_schedules.py $(SEED) $(SCHEDULES)

accuracy: $(VENV)/dev.stamp
	$(BIN)/python tests/maths_accuracy.py $(FUNCTIONS)

# An interrupted run resumes from its log, unless the source has changed.
opinfo: $(VENV)/dev.stamp
	OMP_WAIT_POLICY=passive AXLOOM_CACHE_DIR=$(VENV)/opinfo-cache $(BIN)/python \
		tests/opinfo/run_opinfo.py --results $(VENV)/opinfo.jsonl $(OPINFO_ARGS)

fuzz-sharding: $(VENV)/dev.stamp
	PYTHONPATH=tests $(BIN)/python tests/random_graphs/sharded_graphs.py $(SEED) 2000
	$(BIN)/python tests/sharding/test_random_cuts.py $(SEED) 2000
	$(BIN)/python tests/sharding/test_sharded_gradients.py $(SEED) 200
	$(BIN)/python tests/sharding/test_random_searches.py $(SEED) 800

test-hosts: $(VENV)/dev.stamp
	$(BIN)/python tests/sharding/two_hosts.py

models: $(VENV)/dev.stamp
	$(BIN)/python tests/models/check_models.py $(CHECKS)

fuzz-export: $(VENV)/dev.stamp
	$(BIN)/python tests/shipping/fuzz_loader.py $(SEED) $(or $(COUNT),2000)

shipping: $(VENV)/peers.stamp
	$(BIN)/python tests/shipping/check_shipping.py $(CHECKS)

kernel-diff: $(VENV)/dev.stamp
	$(BIN)/python benchmarks/kernel_diff.py $(BASE) $(SUITES)

demo: $(VENV)/dev.stamp
	$(BIN)/python examples/demo.py $(MODEL)

picture: $(VENV)/dev.stamp
	$(BIN)/python tools/draw_page.py

bench: $(VENV)/peers.stamp
	$(BIN)/python benchmarks/race.py $(ARGS)

bench-ops: $(VENV)/dev.stamp
	$(BIN)/python benchmarks/operators.py --seed $(SEED) $(OPS)

bench-overheads: $(VENV)/peers.stamp
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/second_process.py

bench-start-up: $(VENV)/peers.stamp
	$(BIN)/python benchmarks/start_up.py
	$(BIN)/python benchmarks/start_up.py --generate

bench-embeddings: $(VENV)/peers.stamp
	$(BIN)/python benchmarks/embeddings.py $(EMBEDDINGS_ARGS)

bench-generation: $(VENV)/dev.stamp
	$(BIN)/python benchmarks/generation.py $(GENERATION_ARGS)

bench-memory: $(VENV)/dev.stamp
	$(BIN)/python benchmarks/resident_memory.py
	$(BIN)/python benchmarks/resident_memory.py --generate

bench-passes: $(VENV)/dev.stamp
	$(BIN)/python benchmarks/passes.py $(PASSES_ARGS)

bench-sharding: $(VENV)/dev.stamp
	$(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/tensor_parallel.py
	$(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/sharded_generation.py
	$(BIN)/python benchmarks/fsdp.py
	$(BIN)/torchrun --standalone --nproc-per-node 2 benchmarks/predicted_order.py
	$(BIN)/python benchmarks/large_plan.py
	$(BIN)/python benchmarks/large_plan.py --auto

test-cuda: $(VENV)/dev.stamp
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 -m "" tests/cuda

# It uses the PyTorch that is there, and installs nothing. This is how that finds the back end.
gpu: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)/build/gpu
gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch sees no GPU')"
	mkdir -p build/gpu/axloom.dist-info
	printf 'Name: axloom\nVersion: 0\n' > build/gpu/axloom.dist-info/METADATA
	printf '[torch_dynamo_backends]\naxloom = axloom.frontend.torch.backend:compile_graph\n' \
		> build/gpu/axloom.dist-info/entry_points.txt
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q --numprocesses auto --maxprocesses 16 -m "" tests/cuda
	$(PYTHON) benchmarks/gpu.py kernels calls models

$(VENV)/dev.stamp: pyproject.toml
	@echo "Installing PyTorch and the tools in $(VENV). The first time takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[dev]"
	@# Apart from the rest, since transformers would import it in every process, and print its warnings.
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
		--target $(VENV)/torchao torchao==0.18.0
	touch $@

# With `dev` again, so that its pin of PyTorch holds.
$(VENV)/peers.stamp: $(VENV)/dev.stamp
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[dev,peers]"
	touch $@
