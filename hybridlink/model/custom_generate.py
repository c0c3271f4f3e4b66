"""Generation with latent thinking for a HybridLink export, which holds this file as `custom_generate/generate.py`.

It needs only torch and transformers, and runs only with `trust_remote_code=True`. HybridLink itself never runs it.

In the ids, a latent step is a `<latent>` that follows another: `<latent><latent><latent></latent>` is a span of two.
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
from torch.nn import functional as F
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.utils import cached_file

_BUDGET = 4096  # tokens and latent steps, unless `max_new_tokens` or `max_length` is given


class _Agent:
    def __init__(self, model: Any) -> None:
        name, revision = model.name_or_path, getattr(model.config, "_commit_hash", None)
        settings, link = (
            Path(str(cached_file(name, file, revision=revision)))
            for file in ("custom_generate/settings.json", "hybridlink.safetensors")
        )
        self.model, self.link, self.settings = model, load_file(link), json.loads(settings.read_bytes())
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        self.think, self.end_think, self.latent, self.end_latent = self.settings["anchors"]
        self.embed = model.get_input_embeddings()

    def step(self, hidden: Tensor) -> Tensor:
        """The link: from a hidden state to the next input embedding."""
        self.link = {name: weight.to(hidden) for name, weight in self.link.items()}
        pre, first, second, post = (
            (self.link[f"{name}.weight"], self.link[f"{name}.bias"]) for name in ("pre_ln", "proj1", "proj2", "post_ln")
        )
        inner = F.linear(F.gelu(F.linear(F.layer_norm(hidden, hidden.shape, *pre), *first)), *second)
        return F.layer_norm(hidden + inner, hidden.shape, *post)

    def feed(self, ids: list[int], cache: Any, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run what the cache lacks. Returns the last position's hidden state and logits."""
        steps = [at for at in range(cache.get_seq_length() or 1, len(ids)) if ids[at - 1] == ids[at] == self.latent]
        while (start := cache.get_seq_length()) < len(ids):
            end = next((at for at in steps if at > start), len(ids))
            inputs = self.embed(torch.tensor(ids[start:end], device=self.model.device))
            if start in steps:
                if hidden is None:
                    raise ValueError("past_key_values ends inside a latent span; call again without it")
                inputs[0] = self.step(hidden)
            output = self.model(
                inputs_embeds=inputs[None],
                past_key_values=cache,
                use_cache=True,
                output_hidden_states=True,
                logits_to_keep=1,
            )
            hidden = output.hidden_states[-1][0, -1]
        assert hidden is not None
        return hidden, output.logits[0, -1, : self.settings["vocabulary"]].float()

    def exits(self, steps: int, hidden: Tensor, logits: Tensor, temperature: float) -> bool:
        span = self.settings["span"]
        if steps < span["min_steps"] or 0 < span["max_steps"] <= steps:
            return steps >= span["min_steps"]
        if span["exit_rule"] == "sampled":
            chance = (logits / (temperature or 1)).softmax(-1)[self.end_latent].item()
            return chance > (torch.rand(()).item() if temperature else 0.5)
        if span["exit_rule"] == "cosine":
            table = self.embed.weight[: len(logits)]
            logits = table @ self.step(hidden).to(table) / table.norm(dim=-1)
        return int(logits.argmax()) == self.end_latent

    def run(self, ids: list[int], budget: int, cache: Any, config: Any, streamer: Any) -> list[int]:
        """`ids` with what follows them, up to the end of the turn or of a tool call."""
        if cache.get_seq_length() >= len(ids):
            raise ValueError("past_key_values must hold fewer positions than there are ids")
        reply = self.tokenizer.decode(ids).rpartition(self.settings["reply_opening"])[2].rpartition("</result>")[2]
        thinking = reply.rfind("<think>") > reply.rfind("</think>")
        processors, start, hidden = _processors(config), len(ids), None
        while len(ids) - start < budget:
            hidden, logits = self.feed(ids, cache, hidden)
            if ids[-1] == self.latent:
                steps = next(count for count, token in enumerate([*ids[-2::-1], None]) if token != self.latent)
                temperature = (config.temperature or 1) if config.do_sample else 0
                token = self.end_latent if self.exits(steps, hidden, logits, temperature) else self.latent
            else:
                logits[[self.end_latent, self.think if thinking else self.end_think]] = -torch.inf
                if self.settings["text_only"] or not thinking:
                    logits[self.latent] = -torch.inf
                logits = processors(torch.tensor([ids], device=logits.device), logits[None])[0]
                token = int(logits.softmax(-1).multinomial(1) if config.do_sample else logits.argmax())
                thinking = token == self.think or (thinking and token != self.end_think)
            ids.append(token)
            if streamer:
                streamer.put(torch.tensor([token]))
            tail = self.tokenizer.decode(ids[start:][-16:])  # enough for the longest tag, a character at a time
            if token in self.settings["stop_ids"] or any(tag in tail for tag in self.settings["stop_tags"]):
                break
        return ids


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
    **options: Any,
) -> Any:
    """As `model.generate`, greedy or sampled. The rows of a batch run one after another."""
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
    budget = config.max_new_tokens or (config.max_length - input_ids.size(1) if config.max_length else _BUDGET)
    if streamer:
        streamer.put(input_ids.cpu())
    replies = []
    for row, mask in zip(
        input_ids, torch.ones_like(input_ids) if attention_mask is None else attention_mask, strict=True
    ):
        ids = row[mask.bool()].tolist()
        cache = transformers.DynamicCache(config=model.config) if past_key_values is None else past_key_values
        room = min(budget, agent.settings["context"] - len(ids))
        replies.append(row.new_tensor(agent.run([*ids], room, cache, config, streamer)[len(ids) :]))
    if streamer:
        streamer.end()
    padding = agent.settings["stop_ids"][0] if config.pad_token_id is None else config.pad_token_id
    sequences: Any = torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(replies, True, padding)], dim=1)
    if config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences, past_key_values=cache if len(replies) == 1 else None)
    return sequences
