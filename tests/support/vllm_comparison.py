"""Run by test_vllm.py and test_gpu.py with an RL config: fails unless both back ends give the same episodes."""

import dataclasses
import json
import sys
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM

from hybridlink.config.generation import Rules, Sampling
from hybridlink.config.loader import load_config
from hybridlink.episode import Observation, Thought
from hybridlink.model.weights import LINK_PREFIX, merged_weights
from hybridlink.training.rl.config import RLConfig
from hybridlink.training.rl.grpo import Sample
from hybridlink.training.rl.learner import Learner
from hybridlink.training.rl.prompts import PromptStream
from hybridlink.training.rl.setup import prepare
from hybridlink.training.sft.losses import SelfConditionedLoss
from rollout.agent import make_request
from rollout.distributed.worker import RolloutWorker
from rollout.engine.sequence import Mode
from tests.support.plain import assert_follows_transformers
from tests.support.tiny import EIGHT, assert_same_episode, gold


def teach_other_words(learner):
    """A large update of every weight, the link's too, after which the model still thinks, calls and thinks."""
    rows = json.loads(json.dumps(EIGHT).replace("Plan:", "Be brief:").replace("check it again", "add it then done"))
    episodes = [gold(learner.model, row, system="Be brief.") for row in rows]
    optimizer = torch.optim.Adam(learner.model.requires_grad_().parameters(), 3e-3)
    for _ in range(80):
        sum(learner.optimizer.forward(SelfConditionedLoss(), episodes)).backward()
        optimizer.step()
        optimizer.zero_grad()


def think_while_vllm_stands_still(worker):
    """vLLM's worker processes are stopped in the middle of a pass, and the HF model still finishes a span."""
    long_span = Rules(budget=45, max_context=256, span={"min_steps": 20})
    asked = [
        make_request(worker.model, EIGHT[0]["question"], rules, Sampling(), 0)
        for rules in (long_span, Rules(budget=30, max_context=256, text_only=True))
    ]
    thinker, writer = map(worker.engine.submit, asked)
    while thinker.mode is not Mode.LATENT:
        worker.engine.step()
    processes, written = psutil.Process().children(), len(writer.ids)
    for process in processes:
        process.suspend()
    try:
        while len(thinker.latents) < 15:
            worker.engine.step()
        assert writer.mode is Mode.TEXT and len(writer.ids) <= written + 1
    finally:
        for process in processes:
            process.resume()
    while not (thinker.end and writer.end):
        worker.engine.step()
    return thinker.episode(), writer.episode()


def main(path):
    config = load_config(RLConfig, Path(path), ["--temperature", "0.6", "--rollout.engine.cache_tokens", "9999"])
    setup = prepare(config)
    learner = Learner(config, setup.folder, setup.agent_config, None, None)
    plain = config.model_copy(update={"rollout": config.rollout.model_copy(update={"backend": "hf"})})
    hf, vllm = (RolloutWorker(settings, setup.folder, setup.agent_config) for settings in (plain, config))
    print(vllm.vllm.describe())
    exact = learner.dtype == torch.float32
    backbone = AutoModelForCausalLM.from_pretrained(setup.folder)
    tolerance = 1e-4 if learner.dtype == torch.float32 else 5e-2
    # Long enough that a block of vLLM's prefix cache holds latent vectors.
    assignments = PromptStream(config, setup.problems).draw(3)
    padded = dataclasses.replace(assignments[0].problem, question="x y " * 22 + assignments[0].problem.question)
    long = dataclasses.replace(
        assignments[0], problem=padded, rules=config.rules.model_copy(update={"max_context": 256})
    )

    def compare(rows):
        ours, theirs = ([group[0] for group in worker.generate([*assignments, long], 0)] for worker in (vllm, hf))
        for pair in zip(ours[:rows], theirs[:rows], strict=True):
            assert_same_episode(*pair, tolerance)
        for episode in ours * exact:
            assert_follows_transformers(backbone, hf.model.link, hf.model.renderer, episode, Sampling())
        whole = [
            one
            for one in ours
            if [kind for kind in map(type, one.segments) if kind in (Thought, Observation)][:3]
            == [Thought, Observation, Thought]
        ]
        sampled = vllm.generate([long], config.temperature)
        gap = learner.update([[Sample(episode, 0) for episode in group] for group in sampled])["logprob_gap"]
        assert whole and gap < tolerance, (len(whole), gap)
        return ours

    # In bf16, rounding decides between close tokens, so only what the model knows by heart has to be equal.
    before = compare(4 if exact else 3)
    if exact and config.rollout.backend == "vllm" and config.rollout.vllm.tensor_parallel > 1 and vllm.vllm.core.on_v2:
        for episode in think_while_vllm_stands_still(vllm):
            assert_follows_transformers(backbone, hf.model.link, hf.model.renderer, episode, Sampling())
    assert config.rollout.backend == "vllm_native" or vllm.vllm.cached_positions > 0
    teach_other_words(learner)
    assert learner.update([[Sample(episode, 0) for episode in before]])["logprob_gap"] > 0.05
    weights = dict(merged_weights(learner.model, learner.dtype))
    backbone.load_state_dict(
        {name: weights[name] for name in weights if not name.startswith(LINK_PREFIX)}, strict=False
    )
    unfinished = []
    for worker in (hf, vllm):  # a sync in the middle of a span, after which the episode goes on under the new weights
        running = worker.engine.submit(make_request(worker.model, EIGHT[0]["question"], config.rules, Sampling(), 0))
        while len(running.latents) < 2:
            worker.engine.step()
        worker.sleep()
        worker.load_weights(weights.items())
        while not running.end:
            worker.engine.step()
        unfinished.append(running.episode())
    if exact:
        assert_same_episode(*unfinished, tolerance)
    assert [one.output for one in compare(4 if exact else 0)] != [one.output for one in before]
    print("compared")


if __name__ == "__main__":
    main(sys.argv[1])
