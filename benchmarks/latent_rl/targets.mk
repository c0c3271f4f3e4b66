LATENT_RL ?= runs/latent-rl
# The folder with the half-trained toy and its problems. START names an earlier run's, so that only RL is repeated.
LATENT_RL_TOY = $(or $(START),$(LATENT_RL))
# RL on questions and answers alone: $(call LATENT_RL_RUN,NAME)
LATENT_RL_RUN = $(RUN) train_rl.py --config benchmarks/latent_rl/rl.yaml --seed $(SEED) --model "$(LATENT_RL_TOY)/start/final" \
	--output "$(LATENT_RL)/$(1)" --data "$(LATENT_RL_TOY)/data/problems.jsonl" \
	--validation.data "$(LATENT_RL_TOY)/data/validation.jsonl"
LATENT_RL_TEST = --task math --data "$(LATENT_RL_TOY)/data/test.jsonl" --budget 100 --engine.max-batch 200 --out "$(LATENT_RL)/eval"

.PHONY: latent-rl

latent-rl: $(CORE)  ## RL through the thoughts against RL with constant ones, on a half-trained toy: [SEED= LATENT_RL=DIR START=DIR]
ifndef START
	$(RUN) -m benchmarks.chains "$(LATENT_RL)" --seed $(SEED)
	$(RUN) train_sft.py --config benchmarks/latent_rl/sft.yaml --nproc 1 $(call TOY,$(LATENT_RL),$(LATENT_RL)/base,$(LATENT_RL)/sft)
	$(RUN) -m benchmarks.latent_rl "$(LATENT_RL)" --seed $(SEED)
endif
	$(call LATENT_RL_RUN,constant) --latent-rounds 0
	$(call LATENT_RL_RUN,trained)
	$(HYBRIDLINK) eval --model "$(LATENT_RL_TOY)/start/final,$(LATENT_RL)/constant/final,$(LATENT_RL)/trained/final" \
		--method hybrid $(LATENT_RL_TEST)
	$(HYBRIDLINK) audit --model "$(LATENT_RL)/trained/final" $(LATENT_RL_TEST)
