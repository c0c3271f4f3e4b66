"""From a sequence's last hidden state to its next input: a token, a latent vector, or the end of a span."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import compress

import torch
from torch import Tensor

from hybridlink.config.generation import Sampling
from hybridlink.errors import RunStopped
from hybridlink.model.head import complement
from hybridlink.model.hybrid import HybridModel
from rollout.engine.sampling import penalise_repeats, sample
from rollout.engine.sequence import Mode, Sequence

_NOT_FINITE = "the model's output is not finite; its weights are damaged, or its training diverged"


class Sampler:
    def __init__(self, model: HybridModel) -> None:
        self._model = model
        self._directions: Tensor | None = None

    def reset_cache(self) -> None:
        """Drop what was derived from the weights."""
        self._directions = None

    def advance(self, sequences: list[Sequence], hidden: Tensor) -> None:
        """Give each sequence its next input. The LM head runs once, on the rows that need it."""
        speaking: dict[Sampling, list[int]] = defaultdict(list)
        thinking: dict[Callable[[Tensor], Tensor], list[int]] = defaultdict(list)
        asking: list[int] = []  # thinking rows that ask the head whether to stop
        for row, sequence in enumerate(sequences):
            if sequence.mode is Mode.TEXT:
                speaking[sequence.request.sampling].append(row)
                continue
            latent_turn = sequence.request.latent_turn
            thinking[latent_turn.step if latent_turn else self._model.think].append(row)
            if sequence.may_exit and sequence.span.exit_rule != "cosine":
                asking.append(row)

        if rows := [row for row in asking if sequences[row].span.exit_rule == "head"]:
            going_on = {*compress(rows, self._model.head.rules_out(hidden[rows], self._model.renderer.end_latent))}
            asking = [row for row in asking if row not in going_on]

        exits: set[Sequence] = set()
        if groups := [*speaking.values(), *[asking] * bool(asking)]:
            logits = self._model.head.logits(hidden[[row for rows in groups for row in rows]])
            parts = logits.split([len(rows) for rows in groups])
            for (sampling, rows), part in zip(speaking.items(), parts, strict=False):
                self._speak([sequences[row] for row in rows], part, sampling)
            if asking:
                exits = self._exits([sequences[row] for row in asking], parts[-1])
        for step, rows in thinking.items():
            self._think([sequences[row] for row in rows], step(hidden[rows]), exits)

    def _speak(self, sequences: list[Sequence], logits: Tensor, sampling: Sampling) -> None:
        if sampling.repetition_penalty != 1:
            logits = penalise_repeats(logits, [sequence.ids for sequence in sequences], sampling.repetition_penalty)
        logit_mask = torch.tensor([sequence.logit_mask for sequence in sequences], device=logits.device)
        tokens, logprobs = sample(
            self._model.head.mask_logits(logits, logit_mask), sampling, [one.rng for one in sequences]
        )
        for sequence, token, logprob in zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True):
            if not math.isfinite(logprob):
                raise RunStopped(_NOT_FINITE)
            sequence.append_token(token, logprob)

    def _exits(self, sequences: list[Sequence], logits: Tensor) -> set[Sequence]:
        end = self._model.renderer.end_latent
        # Whether the argmax is `end`, ties included; on a CPU, argmax itself takes several times as long.
        best = ((logits[:, end] > logits[:, :end].amax(-1)) & (logits[:, end] >= logits[:, end:].amax(-1))).tolist()
        exits = {one for one, leaves in zip(sequences, best, strict=True) if leaves and one.span.exit_rule == "head"}
        if rows := [row for row, one in enumerate(sequences) if one.span.exit_rule == "sampled"]:
            temperatures = logits.new_tensor([sequences[row].request.sampling.temperature or 1 for row in rows])
            leave = (logits[rows] / temperatures[:, None]).log_softmax(-1)[:, end]
            odds = zip(rows, leave.tolist(), complement(leave).tolist(), strict=True)
            exits |= {sequences[row] for row, out, on in odds if sequences[row].choose_exit(out, on)}
        return exits

    def _think(self, sequences: list[Sequence], latents: Tensor, exits: set[Sequence]) -> None:
        if rows := [row for row, one in enumerate(sequences) if one.may_exit and one.span.exit_rule == "cosine"]:
            if self._directions is None:
                self._directions = self._model.token_directions()
            nearest = zip(rows, (latents[rows] @ self._directions.T).argmax(-1).tolist(), strict=True)
            exits = exits | {sequences[row] for row, token in nearest if token == self._model.renderer.end_latent}
        latents = latents.cpu()
        if not latents.isfinite().all():
            raise RunStopped(_NOT_FINITE)
        for sequence, latent in zip(sequences, latents, strict=True):
            if sequence in exits:
                sequence.exit_span()
            else:
                sequence.think(latent.clone())
