TEAM_EVAL = --model HuggingFaceTB/SmolLM2-360M-Instruct --task arc_easy,gsm8k --data "$(DATA)" --max-samples 100 \
	--budget 256 --dtype bfloat16 --engine.max-batch 100 --engine.cache-tokens 150000

.PHONY: teams

teams: $(CORE)  ## One agent, a text team and a latent team of SmolLM2-360M, on ARC-Easy and GSM8K: DATA=DIR
	$(NEEDS_DATA)
	$(HYBRIDLINK) eval $(TEAM_EVAL) --method baseline,text_mas,latent_mas --team sequential --out runs/teams/sequential
	$(HYBRIDLINK) eval $(TEAM_EVAL) --method text_mas,latent_mas --team hierarchical --out runs/teams/hierarchical
	$(HYBRIDLINK) eval $(TEAM_EVAL) --method latent_mas --team sequential --soft-tokens --out runs/teams/soft-tokens
	$(HYBRIDLINK) eval $(TEAM_EVAL) --method latent_mas --team sequential --latent-steps 0 --out runs/teams/no-steps
