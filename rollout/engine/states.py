"""A state says how a sequence chooses its next input. Each sequence makes its few states once, at its start."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass

from hybridlink.config.generation import Rules, Sampling, Span
from hybridlink.markup import ANCHORS
from rollout.engine.sampling import candidates_for, clamp_factor

# A logit mask has one of these bits for each anchor that may not be sampled. The stop tokens share the last bit.
THINK, END_THINK, LATENT, END_LATENT, STOP = (1 << index for index in range(len(ANCHORS) + 1))
# These are the columns of the sampler's controls, in fp64.
TEMPERATURE, GREEDY, TOP_K, TOP_P, LOGIT_MASK, SEED, POSITION, CONFIDENCE = range(8)
IDLE_CONTROLS = (1, 1, 0, 1, 0, 0, 0, 1)


@dataclass(frozen=True, slots=True, eq=False)
class State:
    logit_mask: int = 0
    in_span: bool = False
    may_exit: bool = False
    merges: bool = False  # The step is a merged one, which samples a token as text does.
    is_plain: bool = True  # The step needs nothing that a CUDA graph lacks, such as a penalty.
    candidates: int = 0  # Top-k and top-p look at this many of the likeliest tokens.
    controls: bytes = b""  # This is the step's row of the sampler's controls, but for its position.


STOPPED = State()  # A sequence that waits or has ended takes no step.


@dataclass(frozen=True)
class StateMaker:
    """All the states of one sequence share these settings."""

    sampling: Sampling
    seed: int
    confidence: float | None
    vocabulary: int
    needs_logits: bool

    def text(self, rules: Rules, in_think: bool, untrained_anchors: Collection[str]) -> State:
        logit_mask = END_LATENT | sum(1 << ANCHORS.index(anchor) for anchor in {*untrained_anchors})
        if rules.text_only or not in_think:
            logit_mask |= LATENT
        if not rules.may_think:
            logit_mask |= THINK
        if rules.think_guard:
            logit_mask |= THINK if in_think else END_THINK
        return self._sampling(logit_mask)

    def span(self, span: Span, may_exit: bool, latent_only: bool) -> State:
        """Make the state of a latent step. A turn that is `latent_only` has its own vectors, and never exits."""
        if self.confidence is not None and not latent_only:
            # A turn that stopped inside a thought would leave its user without an answer.
            return self._sampling(THINK | END_THINK | LATENT | STOP | (0 if may_exit else END_LATENT), True, may_exit)
        is_plain, controls = not latent_only and span.exit_rule != "cosine", self._controls(0, greedy=True)
        return State(in_span=True, may_exit=may_exit and not latent_only, is_plain=is_plain, controls=controls)

    def _sampling(self, logit_mask: int, merges: bool = False, may_exit: bool = False) -> State:
        sampling = self.sampling
        is_plain = not self.needs_logits and sampling.repetition_penalty == 1
        controls = self._controls(logit_mask, greedy=not sampling.temperature)
        return State(
            logit_mask, merges, may_exit, merges, is_plain, candidates_for(sampling, self.vocabulary), controls
        )

    def _controls(self, logit_mask: int, greedy: bool) -> bytes:
        """A greedy request's log-probs are at temperature 1."""
        sampling = self.sampling
        filters = (0, 1) if greedy else (min(sampling.top_k, self.vocabulary), sampling.top_p)
        temperature = clamp_factor(sampling.temperature or 1)
        return array("d", [temperature, greedy, *filters, logit_mask, self.seed, 0, self.confidence or 0]).tobytes()
