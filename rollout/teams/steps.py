"""A check at start-up chooses the latent step of a model without a trained link.

LatentMAS feeds hidden states back as inputs. Some models take that, and others then write gibberish.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hybridlink import markup
from hybridlink.config.generation import EngineSettings, Rules
from hybridlink.episode import Episode, Prompt, Segment, Thought
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.layout import Slot
from hybridlink.model.realignment import Realignment, SoftToken
from hybridlink.model.renderer import Renderer
from hybridlink.utils.console import log
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.sequence import LatentTurn, Request
from rollout.loading import make_engine
from rollout.teams.roster import TeamOptions

SOFT_TEMPERATURE = 0.3
DERAILED = 1.0  # The steps may lower a plain reply's log-prob by this many nats a token.
_PROBES = {
    "What is the capital of France?": "The capital of France is Paris.",
    "How many legs does a dog have?": "A dog has four legs.",
}
_SILENT_TURNS = 3
_chosen: WeakKeyDictionary[HybridModel, dict[tuple[str, bool, int], "Step"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Step:
    name: str
    function: Callable[[Tensor], Tensor]  # It maps hidden states to the next inputs, both [rows, hidden].
    closes_turn: bool = False  # The end-of-turn token follows a silent member's steps.


def choose_step(model: HybridModel, options: TeamOptions, linked: bool) -> Step:
    if options.step_rule == "soft":
        return _soft(model)
    if options.soft_tokens:
        return Step("soft_tokens", SoftToken(model))
    if linked and not options.latent_space_realign:
        return Step("link", model.think)
    key = options.step_rule, options.latent_space_realign, options.latent_steps
    if key not in (known := _chosen.setdefault(model, {})):
        known[key] = _checked(model, options)
    return known[key]


def _soft(model: HybridModel) -> Step:
    return Step("soft", SoftToken(model, SOFT_TEMPERATURE), closes_turn=True)


def _checked(model: HybridModel, options: TeamOptions) -> Step:
    original, steps = Step("original", Realignment(model, options.latent_space_realign)), options.latent_steps
    if not steps or (cost := harm(model, original, steps)) <= DERAILED:
        return original
    finding = f"LatentMAS's latent step derails this model: it takes {cost:.1f} nats a token from a plain reply."
    if options.step_rule == "original" or options.latent_space_realign:
        log.warning("%s It is used as you asked; --step-rule soft is the alternative.", finding)
        return original
    log.warning("%s Soft tokens and closed turns take its place; --step-rule original keeps it.", finding)
    if (cost := harm(model, soft := _soft(model), steps)) > DERAILED:
        log.warning("Those derail it too, by %.1f nats; try fewer --latent-steps, or a text team.", cost)
    return soft


def after_closed_turn(prompt: Prompt, before: Prompt, renderer: Renderer, follows_up: bool = False) -> Prompt:
    """Put `prompt` behind the end of the silent turn that `before` opened. A follow-up has that end token."""
    closing = renderer.encode(markup.END_THINK) if before.opens_think else []
    closing += [] if follows_up else [renderer.end_of_turn, *renderer.encode("\n")]
    return replace(prompt, ids=closing + prompt.ids)


@torch.inference_mode()
def harm(model: HybridModel, step: Step, steps: int) -> float:
    """Measure by how many nats a token silent turns lower the log-prob of a plain reply to an easy question.

    The check has its own engine, so that it leaves nothing in the team's cache or its counts. NaN counts as infinite.
    """
    renderer = model.renderer
    longest = max(len(renderer.prompt(asked, None).ids + renderer.encode(reply)) for asked, reply in _PROBES.items())
    needed = longest + steps + 16  # A turn needs this many positions, with its closing.
    if not (turns := min(_SILENT_TURNS, model.max_context // needed - 1)) > 0:
        return 0.0
    settings = EngineSettings(cache_tokens=2 * len(_PROBES) * turns * needed, enforce_eager=True)
    engine = make_engine(model, settings)
    thought = engine.gather(_probe(engine, question, step, steps, turns) for question in _PROBES)
    bare = [Episode([part for part in episode.segments if not isinstance(part, Thought)]) for episode in thought]
    return float((_reply_logprob(model, bare) - _reply_logprob(model, thought)).nan_to_num(torch.inf))


async def _probe(engine: AsyncEngine, question: str, step: Step, steps: int, turns: int) -> Episode:
    renderer, rules = engine.model.renderer, Rules(text_only=True, loop_window=0)
    prompt = first = renderer.prompt(question, None)
    history: tuple[Segment, ...] = ()
    for _ in range(turns):
        turn = engine.add(Request(prompt, rules, history=history, latent_turn=LatentTurn(steps, step.function)))
        await engine.generate(turn)
        history = tuple(turn.episode().segments)
        prompt = after_closed_turn(first, first, renderer) if step.closes_turn else first
    return Episode([*history, prompt, renderer.earlier_reply(_PROBES[question], prompt.opens_think)])


def _reply_logprob(model: HybridModel, episodes: list[Episode]) -> Tensor:
    layout = model.lay_out(episodes)
    reply = layout.where(Slot.CHOSEN)
    return model.head(model.hidden_of(layout)[reply - 1], layout.ids[reply], layout.logit_mask[reply]).mean()
