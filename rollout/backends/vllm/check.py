"""The checks at start-up: our step against vLLM's own sampler, latent steps against a prefill, and sleep."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hybridlink.errors import RunStopped
from rollout.backends.vllm.core import Core
from rollout.backends.vllm.protocol import Integers, Reals, Report, Start

NOT_FINITE = "the model's output is not finite; its weights are damaged, or its training diverged"
_TOKENS = list(range(5, 13))
_STEPS = 3
_SAME = 0.02  # two log-probs from passes of the same shape

# From ids, and vectors by position, to a prompt with latent ids.
Prompter = Callable[[list[int], dict[int, Tensor]], list[int]]


def stock_logprob(core: Core) -> float:
    """That of the likeliest token after `_TOKENS`, from vLLM's own sampler."""
    core.add(_TOKENS, None, 1)
    return float(core.finish()[0].new_logprobs.logprobs[0, 0])


def check_text(core: Core, prompt: Prompter, expected: float) -> None:
    """The tokens' embeddings, given as latent vectors, must lead our step to the same log-prob."""
    vectors = core.call("embed_tokens", torch.tensor(_TOKENS)).cpu()
    logprob = _reports(core, prompt(_TOKENS, dict(enumerate(vectors))), -1, 1)[0].logprob[0]
    if not math.isfinite(expected):
        raise RunStopped(NOT_FINITE)
    if not abs(logprob - expected) < _SAME:
        raise RunStopped(f"vLLM gives a log-prob of {expected} after tokens, and {logprob} after their embeddings")


def check_sampling(core: Core) -> None:
    """A draw from the likeliest token alone has a log-prob of 0. A draw that went wrong would give -inf."""
    core.add(_TOKENS, Start(Integers(len(_TOKENS), top_k=1), Reals(temperature=1.0)), 1)
    if (logprob := _finish(core)[0].logprob[0]) != 0:
        raise RunStopped(f"a token that is sampled with top_k 1 has a log-prob of {logprob}")


def check_unchanged(core: Core, change: Callable[[], None]) -> None:
    """`change` takes the weights away, and brings them back."""
    before = _reports(core, _TOKENS, -1, 1)[0].logprob[0]
    change()
    if not abs((after := _reports(core, _TOKENS, -1, 1)[0].logprob[0]) - before) < _SAME:
        raise RunStopped(f"vLLM gives a log-prob of {before} before it sleeps, and {after} with its weights reloaded")


def check_thoughts(core: Core, prompt: Prompter) -> None:
    """A span that is decoded, with each vector staying on the device, must end as a prefill of its vectors does."""
    dtype = core.config.model_config.dtype
    *earlier, decoded = (torch.tensor(one.latent).view(dtype) for one in _reports(core, _TOKENS, 0, _STEPS))
    ids = prompt(_TOKENS + [-1] * len(earlier), dict(enumerate(earlier, len(_TOKENS))))
    prefilled = torch.tensor(_reports(core, ids, len(earlier), 1)[0].latent).view(dtype).float()
    error = float((decoded.float() - prefilled).norm() / prefilled.norm())
    if not error < (1e-3 if dtype == torch.float32 else 0.1):
        raise RunStopped(f"a latent vector that vLLM decodes is {error:.1%} off that from a prefill")


def _reports(core: Core, ids: list[int], steps: int, count: int) -> list[Report]:
    core.add(ids, Start(Integers(len(ids), steps=steps, min_steps=_STEPS), Reals()), count)
    return _finish(core)


def _finish(core: Core) -> list[Report]:
    reports = []
    while core.has_work:
        reports += core.reports(core.step())
    return reports
