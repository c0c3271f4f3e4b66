"""These parts time four ways to write the same kind of reply on the cycle model, in tokens a second.

`text` is stock vLLM, and `ngram` adds its n-gram speculation. `drafts` is `hf` with the lookahead link's verified
drafts, and `merged` is `vllm_native` with merged thoughts. The script, not training, decides how many tokens a forward
pass gives, so these parts compare the cost of the machinery. Each records the tokens a pass that it got.
"""

import functools
import os
import random
from collections.abc import Callable

import torch

from benchmarks.gpu_check.generation import Generate, compile_now, open_backend, open_stock, timed_runs
from benchmarks.gpu_check.models import CYCLE
from benchmarks.gpu_check.part import Part
from benchmarks.gpu_check.scale import Shape, Workload
from benchmarks.gpu_check.summary import SIZES
from hybridlink.config.generation import Rules, Sampling
from hybridlink.episode import Episode, Prompt, Text, Thought
from hybridlink.model.checkpoint import load_model
from rollout.engine.sequence import Request
from rollout.episode import generate

_NGRAM = {"num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 4}


def prompts(workload: Workload, shape: Shape, seed: int) -> list[list[int]]:
    """The prompts follow the cycle, so that n-gram lookup always has a word to propose.

    They open with a round of each state's first word and one of its second. They close with the first round again, so
    that a match with their end, which no word follows, is never the only one.
    """
    rng, words = random.Random(f"{workload} {seed}"), shape.word_ids[: 2 * CYCLE]

    def rounds(count: int) -> list[int]:
        return [words[2 * state + rng.randrange(2)] for _ in range(count) for state in range(CYCLE)]

    shared = [*words[::2], *words[1::2], *rounds(workload.shared // CYCLE - 2)]
    return [[*shared, *rounds(max(1, length // CYCLE - 1)), *words[::2]] for length in workload.own_lengths()]


def reply_tokens(episode: Episode) -> list[int]:
    return [token for part in episode.segments if isinstance(part, Text | Thought) for token in part.ids]


def follows_the_cycle(episode: Episode, shape: Shape) -> bool:
    """A chunk breaks the cycle if the link has read a wrong history, and the next one if its vector was lost."""
    states = [(token - shape.word_ids.start) // 2 for token in reply_tokens(episode) if token in shape.word_ids]
    return len(states) > 1 and states == [step % CYCLE for step in range(len(states))]


def _ours(merges: bool, part: Part) -> None:
    engine, shape = open_backend("vllm_native" if merges else "hf", part, "cycle"), part.scale.training
    compile_now(engine)
    episodes: list[Episode] = []

    def run(batch: list[list[int]], tokens: int) -> int:
        """A merged reply gets half the positions, in which it writes as many tokens."""
        rules = Rules(budget=tokens // (1 + merges), loop_window=0, text_only=not merges)
        opening = [shape.id_of("<think>")] * merges
        asked = enumerate(Prompt(ids + opening, "", opens_think=merges) for ids in batch)
        episodes[:] = generate(
            engine, (Request(prompt, rules, Sampling(temperature=1), seed) for seed, prompt in asked)
        )
        return sum(len(reply_tokens(episode)) for episode in episodes)

    _time(part, run, lambda tokens: sum(episode.forward_passes for episode in episodes))
    part.check("follows_the_cycle", all(follows_the_cycle(episode, shape) for episode in episodes))
    _check_savings(part)
    learner, some = load_model(part.model("cycle")), episodes[:4]
    with torch.no_grad():
        replayed = learner.replay(learner.lay_out(some), 1).cpu()
    gap = (replayed - torch.tensor([logprob for episode in some for logprob in episode.logprobs])).abs().mean()
    part.check("sampler_agrees_with_learner", float(gap) <= part.result_of("models")["bounds"]["logprob"])


drafts, merged = (functools.partial(_ours, merges) for merges in (False, True))


def text(part: Part) -> None:
    _time(part, open_stock(part, "cycle")[1], lambda tokens: tokens)


def ngram(part: Part) -> None:
    """A GPU gets `ngram_gpu`, because vLLM turns asynchronous scheduling off for `ngram`."""
    if part.small:  # Triton's interpreter cannot run the V2 model runner's n-gram kernel.
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    speculation = _NGRAM | {"method": "ngram" if part.small else "ngram_gpu"}
    llm, run = open_stock(part, "cycle", speculative_config=speculation, disable_log_stats=False)
    accepted = [0]

    def counted(batch: list[list[int]], tokens: int) -> int:
        written = run(batch, tokens)
        accepted.extend(row.value for row in llm.get_metrics() if row.name == "vllm:spec_decode_num_accepted_tokens")
        return written

    _time(part, counted, lambda tokens: tokens - (accepted[-1] - accepted[-2]))
    _check_savings(part)


def _check_savings(part: Part) -> None:
    part.check("saves_passes", max(figures["tokens_per_pass"] for figures in part.result["replies"].values()) > 1.1)


def _time(part: Part, run: Generate, last_passes: Callable[[int], int]) -> None:
    """`last_passes` takes the tokens of the last run, and returns its forward passes over all sequences."""
    figures = {}
    for name in SIZES:
        workload = part.scale.workloads[name]
        runs = timed_runs(part, run, workload, functools.partial(prompts, shape=part.scale.training))
        speed, tokens = max(tokens / seconds for tokens, seconds in runs), runs[-1][0]
        figures[name] = {
            "tokens_per_second": speed,
            "seconds": workload.sequences * workload.passes / speed,
            "tokens_per_pass": tokens / last_passes(tokens),
        }
        part.record(replies=figures)
