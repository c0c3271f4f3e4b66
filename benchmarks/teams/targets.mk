TEAM_MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
TEAMS ?= runs/teams-1.7b
# In fp32, as on a CPU, this model takes 7 GB and its KV cache 13 GB.
TEAM_EVAL = --model "$(TEAM_MODEL)" --task arc_easy,gsm8k --data "$(DATA)" --max-samples 100 --budget 300 \
	--engine.max-batch 40 --engine.cache-tokens 32000 $(ARGS)

.PHONY: teams teams-ablations

teams: $(CORE)  ## One agent, a latent team and a text team of SmolLM2-1.7B, on ARC-Easy and GSM8K: DATA=DIR [TEAM_MODEL= TEAMS=DIR ARGS=]
	$(NEEDS_DATA)
	$(HYBRIDLINK) eval $(TEAM_EVAL) --method baseline,latent_mas,text_mas --team sequential --out "$(TEAMS)/sequential"
	$(HYBRIDLINK) report "$(TEAMS)"

teams-ablations: teams  ## After `teams`: the original's step, whole prompts, no steps, and the hierarchical teams
	$(HYBRIDLINK) eval $(TEAM_EVAL) --method latent_mas --team sequential --step-rule original --out "$(TEAMS)/original"
	$(HYBRIDLINK) eval $(TEAM_EVAL) --method latent_mas --team sequential --share-prompts false --out "$(TEAMS)/whole-prompts"
	$(HYBRIDLINK) eval $(TEAM_EVAL) --method latent_mas --team sequential --step-rule soft --latent-steps 0 --out "$(TEAMS)/no-steps"
	$(HYBRIDLINK) eval $(TEAM_EVAL) --method latent_mas,text_mas --team hierarchical --out "$(TEAMS)/hierarchical"
	$(HYBRIDLINK) report "$(TEAMS)"
