BIN := .venv/bin
SLMZOO := $(BIN)/slmzoo
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal
SLMZOO_SHARED ?= ../shared
export SLMZOO_SHARED
# Wheels only, so that nothing compiles. The exceptions are pure Python and publish no wheel.
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --only-binary=:all: \
	--no-binary=rouge-score,sqlitedict,word2number
# The oldest environment in which checkpoints load and training runs from source.
OLDEST := .venv/oldest
OLDEST_PYTHON := 3.12

# Recipes read these from the environment, unexpanded, so that no name is ever run as code.
export PUBLISH_MODEL := $(value MODEL)
export PUBLISH_REPO := $(value REPO)
unexport MODEL REPO
ABLATION_DATA ?= $(wildcard $(SLMZOO_SHARED)/data/en_wikipedia.jsonl.gz)
export ABLATION_DATA

.PHONY: install node demo test test-all test-gpu lint publish ablation bench FORCE

install: .venv/installed

# PYTHON=path selects an interpreter. The file's timestamp changes only when the environment is rebuilt.
.venv/pyvenv.cfg: FORCE
	@scripts/ensure-venv "$$(cat .python-version)" .venv "$(PYTHON)"

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/python $(PIP_INSTALL) -c constraints.txt -e .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/python $(PIP_INSTALL) -c constraints.txt -e ".[dev]"
	touch $@

$(OLDEST)/installed: .venv/installed tests/oldest-requirements.txt
	scripts/ensure-venv $(OLDEST_PYTHON) $(OLDEST)
	$(OLDEST)/bin/python $(PIP_INSTALL) -r tests/oldest-requirements.txt
	$(OLDEST)/bin/python $(PIP_INSTALL) --upgrade --target $(OLDEST)/transformers-4 "transformers==4.57.*"
	touch $@

demo: install
	mkdir -p runs
	$(BIN)/python -c "import json, pydoc_data.topics as docs; print(json.dumps(list(docs.topics.values())))" > runs/python-docs.json
	$(SLMZOO) train --data runs/python-docs.json --out runs/demo --minutes 0.75 --language en
	$(SLMZOO) eval runs/demo --data LICENSE
	$(SLMZOO) generate runs/demo --prompt "A function definition" --max-new-tokens 80

test: .venv/dev-installed
	$(PYTEST) -m "not slow"

# Tests that need llama.cpp, Chromium or Transformers.js skip without them.
test-all: test $(OLDEST)/installed
	SLMZOO_OLDEST_ENVIRONMENT="$(CURDIR)/$(OLDEST)" $(PYTEST) -m slow
	if $(BIN)/python -c "import torch; raise SystemExit(not torch.accelerator.is_available())"; then \
		SLMZOO_DEVICE=auto $(PYTEST) -m on_device; fi

# The tests of ONNX exports in JavaScript need this.
node: install
	@node -e 'process.exit(parseInt(process.versions.node) < 26 ? 1 : 0)' || { echo "Node.js 26 is required" >&2; exit 1; }
	ONNXRUNTIME_NODE_INSTALL=skip npm install --silent --ignore-scripts --prefix .venv/node @huggingface/transformers@4

test-gpu: .venv/dev-installed
	$(BIN)/python benchmarks/device_report.py

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright

publish: install
	@test -n "$$PUBLISH_MODEL" -a -n "$$PUBLISH_REPO" || { echo "Usage: make publish MODEL=directory REPO=owner/name [PUBLIC=1] [DRY_RUN=1]" >&2; exit 2; }
	$(SLMZOO) publish --repo="$$PUBLISH_REPO" $(if $(filter 1,$(PUBLIC)),--public) $(if $(DRY_RUN),--dry-run) -- "$$PUBLISH_MODEL"

ablation: install
	$(SLMZOO) study ablation gdr-a gdr-b gdr-c gdr-d gdr-d-nogeo $${ABLATION_DATA:+--data "$$ABLATION_DATA"} --out runs/ablation \
		--seeds 5 --max-steps 600 --set warm_start=false --set compile=never --set score_chars=300000 \
		--set vocab_size=4096 --set max_position_embeddings=128 \
		--set hidden_size=128 --set intermediate_size=352 --set grade_sizes=8,32,32,8 --set num_attention_heads=2

bench: .venv/dev-installed
	for name in training_throughput decoding onnx_runtime serving scoring sft_throughput; do $(BIN)/python benchmarks/$$name.py $(if $(FULL),--full) || exit; done
ifdef FULL
	$(BIN)/python benchmarks/preprocessing.py --full
	$(BIN)/python benchmarks/noisy_corpus.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/quality.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/published_results.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/applications.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/plans.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/time_to_quality.py --full
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/vocab_extension.py
endif
