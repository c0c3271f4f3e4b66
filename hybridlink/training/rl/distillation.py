"""In on-policy distillation, a frozen teacher scores the student's text, with its own thoughts for the spans."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import GenerationConfig

from hybridlink.episode import Episode, Prompt, Segment, Text, Thought
from hybridlink.model.devices import upload
from hybridlink.model.hybrid import HybridModel
from hybridlink.training.rl.learner_config import LearnerSettings
from hybridlink.training.rl.replay import PolicyBatch

Context = tuple[int, ...]
Thoughts = dict[Context, list[int] | None]  # The teacher's thought after a context is None if it did not finish.


@dataclass
class View:
    """A view is an episode as the teacher reads it, as far as its thoughts are known."""

    segments: list[Segment] = field(default_factory=list)
    places: list[int] = field(default_factory=list)  # Its text tokens have these places in the student's log-probs.
    open_context: Context | None = None  # The view needs a thought after this context to go on.


class Teacher:
    def __init__(self, model: HybridModel, config: LearnerSettings) -> None:
        assert config.distillation is not None
        self._model, self._config, self._settings = model, config, config.distillation
        renderer = model.renderer
        spare_rows = range(renderer.size, len(model.head.weight))
        model.backbone.generation_config = GenerationConfig(  # The teacher is greedy, whatever its checkpoint says.
            eos_token_id=[renderer.end_think, *renderer.stop_ids],
            pad_token_id=renderer.end_of_turn,
            suppress_tokens=[renderer.latent, renderer.end_latent, *spare_rows],
            use_cache=True,
        )

    @torch.no_grad()
    def guide(self, batches: Sequence[PolicyBatch]) -> Tensor:
        """Add the teacher's verdict to each text token's advantage, which makes the update descend the reverse KL.

        Returns that KL's sampled estimate summed over the guided tokens, their number, and the number of all tokens.
        """
        device = self._model.device
        thoughts = self.think_through([episode for batch in batches for episode in batch.episodes])
        totals = torch.zeros(3, device=device)
        for batch in batches:
            views, places, start = [], [], 0
            for episode in batch.episodes:
                view = self.view(episode, thoughts)
                views += [Episode(view.segments)] if view.places else []
                places += [start + place for place in view.places]
                start += len(episode.logprobs)
            totals[1:] += batch.weight * upload([len(places), start], device)
            if places:
                guided = upload(places, device, torch.long)
                gain = (
                    self._model.replay(self._model.lay_out(views), self._config.temperature)
                    - batch.old_logprobs[guided]
                )
                batch.advantages = batch.advantages.index_add(0, guided, gain, alpha=self._settings.weight)
                totals[0] -= batch.weight * gain.sum()
        return totals

    def think_through(self, episodes: Sequence[Episode]) -> Thoughts:
        """Generate a thought for every first span, then for every second, and so on. Equal contexts share one."""
        thoughts: Thoughts = {}
        while True:
            needed = {self.view(episode, thoughts).open_context for episode in episodes}
            contexts = sorted(filter(None, needed - thoughts.keys()), key=lambda context: (-len(context), context))
            if not contexts:
                return thoughts
            while contexts:
                room = min(self._settings.max_thought_tokens, self._model.max_context - len(contexts[0]))
                size = max(1, self._config.micro_batch_tokens // (len(contexts[0]) + room))
                thoughts |= zip(contexts[:size], self._think(contexts[:size], room), strict=True)
                del contexts[:size]

    def view(self, episode: Episode, thoughts: Thoughts) -> View:
        """`<latent>` and the exit choices are left out: a teacher that thinks in text would only discourage them."""
        view, place = View(), 0
        context: list[int] = []
        last_text = max((index for index, part in enumerate(episode.segments) if isinstance(part, Text)), default=0)
        for segment in episode.segments[: last_text + 1]:
            seen: Segment
            places = range(0)
            if isinstance(segment, Thought):
                if (thought := thoughts.get(tuple(context))) is None:
                    view.open_context = tuple(context)
                    break
                seen = Prompt(thought, "")  # The thought is given, so it is not scored.
            elif isinstance(segment, Text):
                size = len(segment.ids) - (segment.ids[-1] == self._model.renderer.latent)
                seen = Text(segment.ids[:size], "", logit_mask=segment.logit_mask[:size])
                places = range(place, place + size)
            else:
                seen = segment
            context += seen.ids
            if len(context) >= self._model.max_context:
                break
            view.segments.append(seen)
            view.places += places
            place += len(segment.logprobs) if isinstance(segment, Text | Thought) else 0
        return view

    def _think(self, contexts: Sequence[Context], room: int) -> list[list[int] | None]:
        """Return what the teacher writes up to its `</think>`. The first context is the longest."""
        model, longest = self._model, len(contexts[0])
        ids = torch.tensor([[-1] * (longest - len(context)) + [*context] for context in contexts], device=model.device)
        with _stock_attention(model):
            output = model.backbone.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=room)
        end = model.renderer.end_think
        return [new[: new.index(end)] if end in new else None for new in output[:, longest:].tolist()]


@contextmanager
def _stock_attention(model: HybridModel) -> Iterator[None]:
    """`generate` pads its batch and keeps a cache of its own, and packed attention takes neither."""
    own = model.config._attn_implementation
    if model.packs:  # Of transformers' own kernels, only the eager one applies a soft cap.
        capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
        model.backbone.set_attn_implementation("eager" if capped else "sdpa")
    try:
        yield
    finally:
        model.backbone.set_attn_implementation(own)
