.PHONY: choice

choice: $(CORE)  ## After `make proof`: does RL learn to choose latent thought, text or a tool?
	$(RUN) -m benchmarks.choice data runs/choice/data
	$(RUN) train_sft.py --config benchmarks/choice/sft.yaml --nproc 1
	$(RUN) train_rl.py --config benchmarks/choice/rl.yaml
	$(RUN) train_rl.py --config benchmarks/choice/rl-no-cost.yaml
	$(HYBRIDLINK) eval --model runs/choice/sft,runs/choice/no-cost,runs/choice/cost --temperature 1 \
		--python.sandbox monty $(call TOY_TEST,runs/choice)
	$(RUN) -m benchmarks.choice table runs/choice/eval/episodes.jsonl
