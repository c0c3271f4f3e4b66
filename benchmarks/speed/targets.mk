.PHONY: bench

bench: $(ALL)  ## Time the engines and SFT beside their baselines: [ARGS="WORKLOAD --repeats N"]
	$(RUN) -m benchmarks.speed $(ARGS)
