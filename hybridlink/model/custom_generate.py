"""An export holds this file as `custom_generate/generate.py`, so that it can think latently without HybridLink.

It needs only torch and transformers, and runs only with `trust_remote_code=True`. HybridLink itself never runs it.

In the ids, the first `<latent>` opens a span, and each further one ends a latent step. With the paper's link,
`<latent><latent><latent></latent>` is a span of two steps. A merged thought's tokens come before its `<latent>`, so
`<latent>add them<latent> up<latent></latent>` has two steps too.

Generation stops after a tool call, or in the chat format after a message of calls. Append the results to the ids and
call again: earlier steps are recomputed from the ids, or taken from `past_key_values` if you pass the same cache.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.utils import cached_file

from hybridlink.model.links.lookahead import LookaheadLink
from hybridlink.model.links.paper import HybridLink
from hybridlink.model.span_rows import PREFIX, SpanRows

_BUDGET = 4096  # A reply may take this many tokens and latent steps, unless `max_new_tokens` or `max_length` is given.

# A position of the KV cache holds a token, or a latent step with its merged tokens. The paper's link merges none.
Position = int | tuple[int, ...]


class _Agent:
    def __init__(self, model: Any) -> None:
        # transformers keeps a Hub repository's code in a folder that is named after the commit. The model itself does
        # not record its revision, and a local folder ignores one.
        name, revision = model.name_or_path, Path(__file__).parents[1].name
        settings_file, link_file = (
            Path(str(cached_file(name, file, revision=revision)))
            for file in ("custom_generate/settings.json", "hybridlink.safetensors")
        )
        self.model, self.settings = model, json.loads(settings_file.read_bytes())
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        self.think, self.end_think, self.latent, self.end_latent = self.settings["anchors"]
        self.embed = model.get_input_embeddings()
        width, shape = self.embed.weight.size(1), self.settings["lookahead"]
        tokens = self.settings["tokens_per_thought"]
        self.link = LookaheadLink(width, tokens, **shape) if shape else HybridLink(width, tokens_per_thought=tokens)
        self.link.load_state_dict({key: value for key, value in load_file(link_file).items() if PREFIX not in key})
        if rows := SpanRows.read(link_file):
            rows.restore(model.get_output_embeddings().weight)

    def positions(self, ids: list[int]) -> list[Position]:
        sizes = range(1, self.link.max_chunk + 1) if isinstance(self.link, LookaheadLink) else [0]
        reserved = {*self.settings["anchors"], *self.settings["stop_ids"]}
        positions: list[Position] = []
        last = None  # This is the index in `ids` of the last `<latent>`.
        for index, token in enumerate(ids):
            positions.append(token)
            if token == self.latent:
                if last is not None and len(chunk := ids[last + 1 : index]) in sizes and reserved.isdisjoint(chunk):
                    positions[-len(chunk) - 1 :] = [tuple(chunk)]
                last = index
        return positions

    def feed(self, positions: list[Position], cache: Any, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the positions that the cache lacks. Return the last one's state [hidden] and logits [vocabulary]."""
        while (start := cache.get_seq_length()) < len(positions):
            # A step of the paper's link needs the state before it, so it starts a forward pass.
            end = next((at for at in range(start + 1, len(positions)) if positions[at] == ()), len(positions))
            run = positions[start:end]
            inputs = self.embed(self.tensor([0 if isinstance(position, tuple) else position for position in run]))
            for at, position in enumerate(run):
                if isinstance(position, tuple):
                    inputs[at] = self.vector(position, hidden)
            output = self.model(
                inputs_embeds=inputs[None],
                past_key_values=cache,
                use_cache=True,
                output_hidden_states=True,
                logits_to_keep=1,
            )
            hidden = output.hidden_states[-1][0, -1].to(inputs)
        assert hidden is not None
        return hidden, output.logits[0, -1, : self.settings["vocabulary"]].float()

    def vector(self, chunk: tuple[int, ...], hidden: Tensor | None) -> Tensor:
        """Return a latent step's input [hidden]."""
        if isinstance(self.link, LookaheadLink):
            return self.link.merge(self.embed, self.tensor([[*chunk, *[-1] * (self.link.max_chunk - len(chunk))]]))[0]
        if hidden is None:
            raise ValueError("past_key_values ends inside a latent span; call again without it")
        return self.link(hidden)

    def latent_step(
        self, positions: list[Position], hidden: Tensor, logits: Tensor, config: Any, confidence: float
    ) -> Position:
        """Return what comes next in a span: a step, or the token that ends the span."""
        span = self.settings["span"]
        steps = next(count for count, position in enumerate(reversed(positions)) if position == self.latent)
        if 0 < span["max_steps"] <= steps:
            return self.end_latent
        may_exit = steps >= span["min_steps"]
        if not isinstance(self.link, LookaheadLink):
            return self.end_latent if may_exit and self.exits(hidden, logits, config) else ()
        masked = [self.think, self.end_think, self.latent, *self.settings["stop_ids"]]
        masked += [self.end_latent] * (not may_exit)
        token = self.sample(positions, logits, masked, config)
        if token == self.end_latent:
            return token
        history = self.tensor([[*_tokens(positions), token][-self.link.window :]])
        chunk = self.link.think(self.embed, hidden[None], history, self.tensor([confidence]))[0][0]
        return tuple(chunk[chunk >= 0].tolist())

    def exits(self, hidden: Tensor, logits: Tensor, config: Any) -> bool:
        """Apply the exit rule of the paper's link."""
        rule, temperature = self.settings["span"]["exit_rule"], (config.temperature or 1) if config.do_sample else 0
        if rule == "sampled":
            chance = (logits / (temperature or 1)).softmax(-1)[self.end_latent].item()
            return chance > (torch.rand(()).item() if temperature else 0.5)
        if rule == "cosine":
            table = self.embed.weight[: len(logits)]
            logits = table @ self.vector((), hidden).to(table) / table.norm(dim=-1)
        return int(logits.argmax()) == self.end_latent

    def sample(self, positions: list[Position], logits: Tensor, masked: list[int], config: Any) -> int:
        logits[masked + self.settings["never_sampled"]] = -torch.inf
        logits = _processors(config)(self.tensor([_tokens(positions)]).to(logits.device), logits[None])[0]
        return int(logits.softmax(-1).multinomial(1) if config.do_sample else logits.argmax())

    def run(self, ids: list[int], budget: int, cache: Any, config: Any, confidence: float, streamer: Any) -> list[int]:
        """Return the ids that follow `ids`, up to the end of the turn or of a tool call."""
        self.link.to(self.embed.weight.device, self.embed.weight.dtype)
        positions = self.positions(ids)
        if cache.get_seq_length() >= len(positions):
            raise ValueError("past_key_values must hold fewer positions than the ids take")
        so_far = self.tokenizer.decode(ids).rpartition(self.settings["reply_opening"])[2].rpartition("</result>")[2]
        thinking, hidden = so_far.rfind("<think>") > so_far.rfind("</think>"), None
        reply: list[int] = []
        text: list[int] = []  # A tag that stops generation counts only in these tokens, which are outside spans.
        for _ in range(min(budget, self.settings["context"] - len(positions))):
            hidden, logits = self.feed(positions, cache, hidden)
            if positions[-1] == self.latent or isinstance(positions[-1], tuple):
                position = self.latent_step(positions, hidden, logits, config, confidence)
            else:
                masked = [self.end_latent, self.think if thinking else self.end_think]
                masked += [self.latent] * (self.settings["text_only"] or not thinking)
                position = self.sample(positions, logits, masked, config)
                thinking = position == self.think or (thinking and position != self.end_think)
                text.append(position)
            positions.append(position)
            written = [*position, self.latent] if isinstance(position, tuple) else [position]
            reply += written
            if streamer:
                streamer.put(torch.tensor(written))
            tail = self.tokenizer.decode(text[-16:])  # That is enough for the longest tag, a character at a time.
            if position in self.settings["stop_ids"] or any(tag in tail for tag in self.settings["stop_tags"]):
                break
        return reply

    def tensor(self, values: list) -> Tensor:
        return torch.tensor(values, device=self.embed.weight.device)


def _tokens(positions: list[Position]) -> list[int]:
    return [token for position in positions for token in (position if isinstance(position, tuple) else [position])]


def _processors(config: Any) -> Any:
    processors = transformers.LogitsProcessorList()
    if config.repetition_penalty not in (None, 1):
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
    if config.do_sample:
        processors.append(transformers.TemperatureLogitsWarper(float(config.temperature or 1)))
        processors += [transformers.TopKLogitsWarper(config.top_k)] if config.top_k else []
        processors += [transformers.TopPLogitsWarper(config.top_p)] if config.top_p else []
    return processors


@torch.no_grad()
def generate(
    inputs: Tensor | None = None,
    *,
    model: Any,
    input_ids: Any = None,
    attention_mask: Tensor | None = None,
    past_key_values: Any = None,
    generation_config: Any = None,
    streamer: Any = None,
    confidence: float | None = None,
    **options: Any,
) -> Any:
    """Generate as `model.generate` does, greedy or sampled. The rows of a batch run one after another.

    A token joins a merged thought if the lookahead link gives it the probability `confidence`, by default the export's.
    """
    input_ids = input_ids if inputs is None else inputs
    config = copy.deepcopy(generation_config or model.generation_config)
    known = {"max_new_tokens", "max_length", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty"}
    known |= {"pad_token_id", "return_dict_in_generate", "use_cache", "token_type_ids", "tokenizer"}
    if unknown := sorted(name for name, value in options.items() if value is not None and name not in known):
        raise ValueError(f"generation with latent thinking does not take {', '.join(unknown)}")
    if len(input_ids) > 1 and (past_key_values is not None or streamer):
        raise ValueError("past_key_values and streamer take one sequence at a time")
    config.update(**{name: value for name, value in options.items() if value is not None})
    if not hasattr(model, "_hybridlink"):
        model._hybridlink = _Agent(model)
    agent = model._hybridlink
    if confidence is not None and not (agent.settings["lookahead"] and 0 <= confidence <= 1):
        raise ValueError("confidence must be between 0 and 1, and needs a model with the lookahead link")
    confidence = agent.settings["confidence"] if confidence is None else confidence
    budget = config.max_new_tokens or (config.max_length - input_ids.size(1) if config.max_length else _BUDGET)
    if streamer:
        streamer.put(input_ids.cpu())
    replies = []
    for row, mask in zip(
        input_ids, torch.ones_like(input_ids) if attention_mask is None else attention_mask, strict=True
    ):
        cache = transformers.DynamicCache(config=model.config) if past_key_values is None else past_key_values
        ids = row[mask.bool()].tolist()
        replies.append(row.new_tensor(agent.run(ids, budget, cache, config, confidence, streamer)))
    if streamer:
        streamer.end()
    padding = agent.settings["stop_ids"][0] if config.pad_token_id is None else config.pad_token_id
    sequences: Any = torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(replies, True, padding)], dim=1)
    if config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences, past_key_values=cache if len(replies) == 1 else None)
    return sequences
