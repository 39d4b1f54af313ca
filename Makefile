# PYTHON builds .venv. To use an environment that already has the libraries, and install nothing,
# name its interpreter as USE: make gpu-check USE=python
PYTHON ?= python3
RUN := $(or $(USE),.venv/bin/python)
READY := $(if $(USE),,.venv/ready)

# The variables of `make lora`, which docs/training.md lists. An empty one leaves recipe_min.py's
# default. Assigning these keeps the environment, where conda sets SIZE, from setting them.
OUT = runs/lora
FAST = 1
$(foreach name,MODEL COUNT CANDIDATES STEPS SIZE SECOND_STEPS SECOND_SIZE SAMPLING_STEPS \
	BATCH_SIZE BETA LR SFT_WEIGHT SAVE_EVERY ARGS,$(eval $(name) =))
option = $(if $(2),--$(1) $(2))
path_option = $(if $(2),--$(1) '$(subst ','\'',$(2))')
is_true = $(filter-out 0 no No NO false False FALSE off Off OFF --no-fast,$(1))
RECIPE_OPTIONS = $(call path_option,out,$(OUT)) $(call path_option,model,$(MODEL)) \
	$(call path_option,prompts,$(PROMPTS)) $(call path_option,clips,$(CLIPS)) \
	$(call option,count,$(COUNT)) $(call option,candidates,$(CANDIDATES)) \
	$(call option,steps,$(STEPS)) $(call option,last-steps,$(SECOND_STEPS)) \
	$(call option,size,$(SIZE)) $(call option,last-size,$(SECOND_SIZE)) \
	$(call option,generate.sampling-steps,$(SAMPLING_STEPS)) $(patsubst --%,--label.%,$(JUDGE)) \
	$(call option,train.batch-size,$(BATCH_SIZE)) $(call option,train.beta,$(BETA)) \
	$(call option,train.lr,$(LR)) $(call option,train.sft-weight,$(SFT_WEIGHT)) \
	$(call option,train.shift,$(SHIFT)) $(call option,train.save-every,$(SAVE_EVERY)) \
	$(call path_option,train.sample-prompts,$(SAMPLES)) $(if $(call is_true,$(FAST)),,--no-fast) \
	$(if $(call is_true,$(KEEP_LABELS)),--keep-labels) $(if $(call is_true,$(DRY_RUN)),--dry-run)

.PHONY: demo lora test lint bench gpu-dry gpu-check

demo: $(READY)
	$(RUN) psdpo_min.py

lora: $(READY)
	@$(RUN) recipe_min.py $(RECIPE_OPTIONS) $(ARGS)

test: $(READY)
	OMP_NUM_THREADS=1 $(RUN) -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(READY)
	$(RUN) -m experiments.bench

gpu-dry: $(READY)
	PYTHONPATH=tests $(RUN) -m null_gpu $(ONLY)
	$(if $(ONLY),,PYTHONPATH=tests $(RUN) -m null_gpu.recipe)

gpu-check: $(READY)
	$(RUN) -m experiments.gpu_check $(ONLY)

.venv/ready: pyproject.toml requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable . -r requirements-dev.txt
	touch $@
