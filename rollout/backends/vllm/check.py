"""These checks run when vLLM starts. They compare our step with vLLM's own sampler, and decoding with a prefill."""

import math
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from hybridlink.errors import RunStopped
from hybridlink.model.links.paper import HybridLink
from rollout.backends.vllm.core import Core
from rollout.backends.vllm.protocol import Integers, Reals, Report, Start, Vocabulary
from rollout.engine.sampler import NOT_FINITE

_TOKENS = list(range(5, 13))
_STEPS = 3
_SAME = 0.02  # Two log-probs from passes of the same shape may differ by this much.

Prompter = Callable[[list[int], dict[int, Tensor]], list[int]]  # It puts latent ids at the vectors' positions.


def check_latent_inputs(core: Core, prompt: Prompter, anchors: tuple[int, ...], decoded: bool) -> None:
    """Check that vLLM feeds the latent vectors of a prompt and, with `decoded`, those that our step makes.

    vLLM's own sampler must still be in place. The link is an untrained one of the paper's, because its output is
    continuous: the lookahead link's could jump with a rounding error.
    """
    core.add(_TOKENS, None, 1)
    if not math.isfinite(expected := core.finish()[0].logprobs[0]):
        raise RunStopped(NOT_FINITE)
    vectors = core.call("embed_tokens", torch.tensor(_TOKENS)).cpu()
    link = HybridLink(vectors.size(1), float(vectors.float().std())) if decoded else None
    core.call("take_over_sampling", Vocabulary(core.config.model_config.get_vocab_size(), anchors), link, False)
    logprob = _reports(core, prompt(_TOKENS, dict(enumerate(vectors))))[0].logprobs[0]
    if not abs(logprob - expected) < _SAME:
        raise _failed(f"it gives a log-prob of {expected} after tokens, and {logprob} after their embeddings")
    if not decoded:
        return
    *earlier, last = (torch.tensor(report.latent).view(vectors.dtype) for report in _reports(core, _TOKENS, 0, _STEPS))
    ids = prompt(_TOKENS + [-1] * len(earlier), dict(enumerate(earlier, len(_TOKENS))))
    prefilled = torch.tensor(_reports(core, ids, len(earlier))[0].latent).view(vectors.dtype).float()
    error = float((last.float() - prefilled).norm() / prefilled.norm())
    if not error < (1e-3 if vectors.dtype == torch.float32 else 0.1):
        raise _failed(f"a latent vector that it decodes is {error:.1%} off that from a prefill")


def check_sampling(core: Core, thinks: bool) -> None:
    """A draw at a temperature near 0 has a log-prob of 0, or of a tie. A draw that went wrong would give far less.

    This is also the step's first run, in which it is compiled.
    """
    core.add(_TOKENS, Start(Integers(len(_TOKENS)), Reals(temperature=1e-9), thinks, tokens=array("i", _TOKENS)), 1)
    if not (logprob := core.finish()[0].logprobs[0]) > -10:
        raise _failed(f"a token that is sampled at a temperature near 0 has a log-prob of {logprob}")


def check_unchanged(core: Core, change: Callable[[], None]) -> None:
    """`change` takes the weights away, and brings them back."""
    before = _reports(core, _TOKENS)[0].logprobs[0]
    change()
    if not abs((after := _reports(core, _TOKENS)[0].logprobs[0]) - before) < _SAME:
        raise _failed(f"it gives a log-prob of {before} before it sleeps, and {after} with its weights reloaded")


def _reports(core: Core, ids: list[int], steps: int = -1, count: int = 1) -> list[Report]:
    """Take `count` greedy steps after `ids`, which end in text or after `steps` latent steps."""
    core.add(ids, Start(Integers(len(ids), steps=steps, min_steps=_STEPS), thinks=steps >= 0), count)
    return core.finish()


def _failed(reason: str) -> RunStopped:
    return RunStopped(f"vLLM failed its check at start-up: {reason}. Use the back end hf for this model")
