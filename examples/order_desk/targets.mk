.PHONY: order-desk

DESK := examples/order_desk
DESK_RUNS := runs/order-desk
DESK_EVAL := --data $(DESK_RUNS)/data/test.jsonl --environment $(DESK)/desk.py:OrderDesk --environment-limits.max-replies 3 \
	--temperature 1 --budget 120 --max-tool-calls 3 --timed 4 --out $(DESK_RUNS)/eval

order-desk: $(CORE)  ## A support agent from logs, tools and a reward: SFT, RL and evaluation, beside a text-only one
	$(RUN) -m examples.order_desk.make_data $(DESK_RUNS)/data
	$(HYBRIDLINK) data convert $(DESK_RUNS)/data/logs.jsonl --format chat --overwrite --out $(DESK_RUNS)/data/trajectories.jsonl
	$(HYBRIDLINK) sft --config $(DESK)/sft.yaml --nproc 1
	$(HYBRIDLINK) rl --config $(DESK)/rl.yaml
	$(HYBRIDLINK) eval --model $(DESK_RUNS)/sft,$(DESK_RUNS)/rl $(DESK_EVAL)
	$(HYBRIDLINK) sft --config $(DESK)/sft-text.yaml --nproc 1
	$(HYBRIDLINK) rl --config $(DESK)/rl-text.yaml
	$(HYBRIDLINK) eval --model $(DESK_RUNS)/sft,$(DESK_RUNS)/rl,$(DESK_RUNS)/text-sft,$(DESK_RUNS)/text-rl $(DESK_EVAL)
