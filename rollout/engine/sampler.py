"""From a sequence's last hidden state to its next input: a token, a latent vector, or the end of a span.

The device fills one table of decisions, with a row for each sequence, and the host reads that table once.
"""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hybridlink.errors import RunStopped
from hybridlink.model.head import complement
from hybridlink.model.hybrid import HybridModel
from rollout.engine import sampling
from rollout.engine.logit_processors import process_logits
from rollout.engine.sampling import GREEDY, LOGIT_MASK, TEMPERATURE, TOP_K, TOP_P, Distribution
from rollout.engine.sequence import Mode, Sequence

# The columns of the table, in fp32. The latent vector takes those from LATENT on.
TOKEN, LOGPROB, EXIT_LOGPROB, STEP_LOGPROB, FINITE, LATENT = range(6)
_NOT_FINITE = "the model's output is not finite; its weights are damaged, or its training diverged"


class Sampler:
    def __init__(self, model: HybridModel) -> None:
        self._model, self._vocabulary = model, model.renderer.size
        self._anchors = torch.tensor(model.head.anchors, dtype=torch.long, device=model.device)
        self._directions: Tensor | None = None

    def reset_cache(self) -> None:
        """Drop what was derived from the weights."""
        self._directions = None

    def advance(self, sequences: list[Sequence], hidden: Tensor) -> None:
        """Give each sequence its next input."""
        if sequences:
            self.apply(sequences, self.decide_each(sequences, hidden, self.controls(sequences)))

    def controls(self, sequences: list[Sequence]) -> Tensor:
        """Each sequence's settings and random numbers for one step, on the CPU."""
        rows = [
            sampling.token_controls(one.request.sampling, one.logit_mask, self._vocabulary, one.rng)
            if one.mode is Mode.TEXT
            else sampling.greedy_controls(one.request.sampling.temperature, 0, self._vocabulary)
            for one in sequences
        ]
        return torch.from_numpy(np.array(rows, np.float64).reshape(-1, len(self.idle_controls())))

    def idle_controls(self) -> list[float]:
        return sampling.greedy_controls(1, 0, self._vocabulary)

    @staticmethod
    def is_plain(sequence: Sequence) -> bool:
        """Whether `decide` does all that this sequence's next step needs."""
        if sequence.mode is Mode.TEXT:
            return not (sequence.request.needs_logits or sequence.request.sampling.repetition_penalty != 1)
        return not sequence.request.latent_turn and sequence.span.exit_rule != "cosine"

    def decide(self, hidden: Tensor, controls: Tensor, filtered: bool) -> Tensor:
        """The table, in static shapes: every row gets a token, an exit test and a latent vector."""
        odds = self._distribution(self._model.head.logits(hidden), controls, self._vocabulary * filtered)
        tokens = torch.where(controls[:, GREEDY] > 0, odds.scaled.argmax(-1), sampling.draw(odds.weights, controls))
        latents = torch.zeros_like(hidden) if self._model.link is None else self._model.think(hidden)
        return torch.cat([self._scores(odds, tokens), _checked(latents)], dim=1)

    def decide_each(self, sequences: list[Sequence], hidden: Tensor, controls: Tensor) -> Tensor:
        """The same table, with the head and the link run only on the rows that need them."""
        table = torch.zeros(len(sequences), LATENT + hidden.size(1), device=hidden.device)
        table[:, TOKEN] = -1
        in_text = [row for row, one in enumerate(sequences) if one.mode is Mode.TEXT]
        thinking: dict[Callable[[Tensor], Tensor], list[int]] = defaultdict(list)
        asking: dict[str, list[int]] = defaultdict(list)  # by exit rule
        for row, one in enumerate(sequences):
            if one.mode is Mode.LATENT:
                thinking[one.request.latent_turn.step if one.request.latent_turn else self._model.think].append(row)
                if one.may_exit:
                    asking[one.span.exit_rule].append(row)

        if (rows := asking["head"]) and hidden.is_cpu:
            goes_on = self._model.head.rules_out(hidden[rows], self._model.renderer.end_latent)
            asking["head"] = [row for row, sure in zip(rows, goes_on, strict=True) if not sure]
        if rows := in_text + asking["head"] + asking["sampled"]:
            index = _index(rows, hidden)
            table[index, :FINITE] = self._score_each([sequences[row] for row in rows], hidden[index], controls[rows])
        for step, rows in thinking.items():
            index = _index(rows, hidden)
            table[index, FINITE:] = _checked(step(hidden[index]))
        if rows := asking["cosine"]:
            if self._directions is None:
                self._directions = self._model.token_directions()
            index = _index(rows, hidden)
            table[index, TOKEN] = (table[index, LATENT:].to(self._directions) @ self._directions.T).argmax(-1).float()
        return table

    def agrees(self, table: Tensor, hidden: Tensor, controls: Tensor, tolerance: float) -> bool:
        """Whether a table that a CUDA graph made is what `decide` could give without one, rounding apart."""
        odds = self._distribution(self._model.head.logits(hidden), controls, 0)
        tokens, latents = table[:, TOKEN].long(), self.decide(hidden, controls, False)[:, LATENT:]
        slack = 5 * tolerance / controls[:, TEMPERATURE].clamp(max=1)
        excess = table[:, LOGPROB] - odds.logprob(tokens)
        filtered = (controls[:, TOP_K] < self._vocabulary) | (controls[:, TOP_P] < 1)  # that only raises a log-prob
        right = (excess >= -slack) & (filtered | (excess <= slack))
        right &= (controls[:, GREEDY] == 0) | (odds.logprob(tokens) + odds.log_total >= -slack)
        right &= (table[:, LATENT:] - latents).norm(dim=1) <= tolerance * latents.norm(dim=1)
        return bool((right | ~odds.log_total.isfinite() | ~latents.isfinite().all(1)).all())

    def apply(self, sequences: list[Sequence], table: Tensor) -> dict[Sequence, tuple[int, Tensor]]:
        """The step's one host sync. Returns the row, and the host's copy, of each latent vector that was taken."""
        table = table[: len(sequences)].cpu()
        thinking = [row for row, one in enumerate(sequences) if one.mode is Mode.LATENT]
        latents = iter(table[thinking, LATENT:].to(self._model.head.weight.dtype).unbind() if thinking else ())
        end, taken = self._model.renderer.end_latent, {}
        for row, (sequence, decision) in enumerate(zip(sequences, table[:, :LATENT].tolist(), strict=True)):
            if sequence.mode is Mode.DONE:  # its logit mask failed
                continue
            latent = next(latents) if sequence.mode is Mode.LATENT else None
            if not math.isfinite(decision[LOGPROB]) or (latent is not None and not decision[FINITE]):
                sequence.fail(RunStopped(_NOT_FINITE))
            elif latent is None:
                sequence.append_token(int(decision[TOKEN]), decision[LOGPROB])
            elif sequence.may_exit and (
                sequence.choose_exit(decision[EXIT_LOGPROB], decision[STEP_LOGPROB])
                if sequence.span.exit_rule == "sampled"
                else decision[TOKEN] == end
            ):
                sequence.exit_span()
            else:
                taken[sequence] = row, latent
                sequence.think(latent)
        return taken

    def _distribution(self, logits: Tensor, controls: Tensor, candidates: int) -> Distribution:
        bits = controls[:, LOGIT_MASK, None].long() >> torch.arange(len(self._anchors), device=logits.device)
        logits[:, self._anchors] = logits[:, self._anchors].masked_fill(bits % 2 == 1, -torch.inf)
        return sampling.distribution(logits, controls, candidates)

    def _score_each(self, sequences: list[Sequence], hidden: Tensor, controls: Tensor) -> Tensor:
        logits = self._model.head.logits(hidden)
        special = [row for row, one in enumerate(sequences) if one.mode is Mode.TEXT and not self.is_plain(one)]
        for row in special:
            process_logits(logits[row], sequences[row])
        host = controls.numpy()
        filtered = (host[:, TOP_K] < self._vocabulary) | (host[:, TOP_P] < 1)
        controls = controls.to(hidden.device, non_blocking=True)
        odds = self._distribution(logits, controls, int(host[filtered, TOP_K].max(initial=0)))
        if host[:, GREEDY].all():
            tokens = odds.scaled.argmax(-1)
        else:
            tokens = sampling.draw(odds.weights, controls)
            if greedy := host[:, GREEDY].nonzero()[0].tolist():
                index = _index(greedy, hidden)
                tokens[index] = odds.scaled[index].argmax(-1)
        for row in special:
            if count := sequences[row].request.top_logprobs:
                values, ids = (odds.scaled[row] - odds.log_total[row]).topk(min(count, self._vocabulary))
                pairs = zip(ids.tolist(), values.tolist(), strict=True)
                sequences[row].top_logprobs.append({token: value for token, value in pairs if value > -math.inf})
        return self._scores(odds, tokens)

    def _scores(self, odds: Distribution, tokens: Tensor) -> Tensor:
        leave = odds.scaled[:, self._model.renderer.end_latent] - odds.log_total
        return torch.stack([tokens.float(), odds.logprob(tokens), leave, complement(leave)], dim=1)


def _checked(latents: Tensor) -> Tensor:
    return torch.cat([latents.isfinite().all(1, keepdim=True).float(), latents.float()], dim=1)


def _index(rows: list[int], like: Tensor) -> Tensor:
    """Indexing a GPU's tensor with a list would wait for the GPU."""
    return torch.tensor(rows).to(like.device, non_blocking=True)
