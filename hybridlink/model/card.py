"""The model card of an export."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from hybridlink import markup
from hybridlink.model.call_syntax import CallSyntax
from hybridlink.model.hybrid import AgentConfig
from hybridlink.model.schemas import tool_schemas
from hybridlink.utils.results import read_results, results_table

_LIMIT = """\
Latent thinking needs the link in `hybridlink.safetensors` and a runtime that feeds it back. Runtimes without it, such
as llama.cpp, Ollama or transformers without `trust_remote_code=True`, load the backbone but **cannot think latently**:
they write text in spans that were trained to hold vectors, so the results here do not apply to them."""
_PLAIN = """\
`trust_remote_code=True` replaces `generate` with [`custom_generate/generate.py`](custom_generate/generate.py). In the
ids that it returns, each `<latent>` that follows another is one latent step. The chat template supplies the trained
system prompt, unless the messages start with one."""
_PROTOCOL = """\
The agent calls a tool in its text, and `generate` stops after the closing tag. Append `<result>OUTPUT</result>` to the
ids, with no role marker or line break, and generate again. In OUTPUT, write the `<` of the format's own tags as
`&lt;`."""
_SANDBOX = "**Run code that the model writes only in a sandbox.**"
_CHAT_PROTOCOL = """\
The agent is in the chat format: it replies in plain text, and calls tools as its chat template writes them. Give their
JSON schemas to `apply_chat_template`, and read a reply with `tokenizer.parse_response`. Append the results to the ids,
as the snippet does: applying the template again would lose the latent steps. A call looks like:"""
_LOADING = """\
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

name = {name!r}
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
messages = [{{"role": "user", "content": {question!r}}}]
{tools}ids = tokenizer.apply_chat_template({given}, add_generation_prompt=True, return_tensors="pt")["input_ids"]
start, cache = ids.size(1), DynamicCache(config=model.config)
"""
_ONE_ROUND = """\
ids = model.generate(ids, past_key_values=cache, do_sample=False)
"""
_TOOL_LOOP = """\
for _ in range(6):
    seen = ids.size(1)
    ids = model.generate(ids, past_key_values=cache, do_sample=False)
    call = re.search(r"<({calls})>(.*)</\\1>", tokenizer.decode(ids[0, seen:]), re.DOTALL)
    if not call:
        break
    output = input(f"{{call[0]}} gives: ")  # put your tools here
    output = re.sub(r"<(?=/?(?:{tags})>)", "&lt;", output)
    result = tokenizer.encode(f"<result>{{output}}</result>", add_special_tokens=False, split_special_tokens=True)
    ids = torch.cat([ids, torch.tensor([result])], dim=1)
"""
_CHAT_TOOLS = "tools = {schemas!r}  # add your tools' JSON schemas here\n"
_CHAT_LOOP = """\
control = re.compile("|".join(map(re.escape, tokenizer.all_special_tokens)))
for _ in range(6):
    seen = ids.size(1)
    ids = model.generate(ids, past_key_values=cache, do_sample=False)
    reply = tokenizer.parse_response(ids[0, seen:], prefix=ids[0, :seen], tools=tools)
    if not (calls := reply.get("tool_calls")):
        break
    exchange = [*messages, {{"role": "assistant", "content": "", "tool_calls": calls}}]
    for call in calls:
        output = input(f"{{call['function']}} gives: ")  # put your tools here
        exchange.append({{"role": "tool", "name": call["function"]["name"], "content": control.sub(" ", output)}})
    before = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    text = tokenizer.apply_chat_template(exchange, tools=tools, tokenize=False, add_generation_prompt=True)
    results = text[text.index({opening!r}, len(before)) :].removeprefix({end!r})
    ids = torch.cat([ids, torch.tensor([tokenizer.encode(results, add_special_tokens=False)])], dim=1)
"""
_PRINTING = """\
print(re.sub("(<latent>)+", "<latent>", tokenizer.decode(ids[0, start:])))
"""
_QUESTION = "What is 37 * 43?"
_TEXT_ONLY = "This is a text-only agent. Its link is untrained, and it cannot think latently in any runtime."


def results_for(summary: Path, fingerprint: str) -> list[dict[str, Any]]:
    """The results in an evaluation's summary that were measured on these very weights."""
    return [result for result in read_results(summary) if result.get("fingerprint") == fingerprint]


def model_card(
    agent_config: AgentConfig, name: str, results: Sequence[dict[str, Any]], syntax: CallSyntax | None = None
) -> str:
    """`syntax` is that of an agent in the chat format."""
    header: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["hybridlink"]}
    if agent_config.recipe and not agent_config.recipe[0].get("local_model"):
        header["base_model"] = agent_config.recipe[0]["model"]
    thinks = "thinks in text" if agent_config.text_only else "thinks in latent space"
    table = results_table([result | {"model": name} for result in results])
    table += "\n\n`text`, `latent`, `passes` and `calls` are means per problem; a pass is a token or a latent step."
    tools = ", ".join([*agent_config.tools, *["those that you give it"] * bool(syntax)]) or "none"
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {name}",
        f"A HybridLink agent that {thinks} and acts in text. Tools: {tools}.",
        "## With transformers",
        _fenced("sh", "pip install torch 'transformers>=5.19'"),
        _fenced("python", _chat_snippet(agent_config, syntax, name) if syntax else _snippet(agent_config, name)),
        _PLAIN,
        *_densities(agent_config.densities),
        *_protocol(agent_config, syntax),
        "## With HybridLink",
        "HybridLink adds the sandbox, search, batching, vLLM and an OpenAI-compatible server. In its checkout:",
        _fenced("sh", "pip install ."),
        _fenced(
            "python", f"from rollout import Agent\n\nprint(Agent.from_pretrained({name!r}).run({_QUESTION!r}).output)"
        ),
        "## Limits",
        _TEXT_ONLY if agent_config.text_only else _LIMIT,
        "## Results",
        table if results else "These weights have not been evaluated.",
        "## Recipe",
        _fenced("yaml", yaml.safe_dump([*agent_config.recipe], sort_keys=False))
        if agent_config.recipe
        else "Not recorded.",
        'The method is from "Hybrid Reasoning Agents" (Zou et al., arXiv 2610.18861).',
        "The licence of the base model applies.",
    ]
    return "\n\n".join(sections) + "\n"


def _densities(densities: Sequence[int]) -> list[str]:
    if len(densities) < 2:
        return []
    return [
        f"A latent step can stand for {', '.join(map(str, densities))} tokens of reasoning; the first is the default. "
        f"For fewer steps, pass `density={densities[-1]}` to `apply_chat_template`."
    ]


def _snippet(agent_config: AgentConfig, name: str) -> str:
    loop = _TOOL_LOOP.format(
        calls="|".join(markup.CALL_TAGS), tags="|".join(["think", "latent", "result", "answer", *markup.CALL_TAGS])
    )
    loading = _LOADING.format(name=name, question=_QUESTION, tools="", given="messages")
    return loading + (loop if agent_config.tools else _ONE_ROUND) + _PRINTING


def _chat_snippet(agent_config: AgentConfig, syntax: CallSyntax, name: str) -> str:
    tools = _CHAT_TOOLS.format(schemas=tool_schemas(agent_config.tools))
    loading = _LOADING.format(name=name, question=_QUESTION, tools=tools, given="messages, tools")
    return loading + _CHAT_LOOP.format(opening=syntax.results_opening, end=syntax.end_token) + _PRINTING


def _protocol(agent_config: AgentConfig, syntax: CallSyntax | None) -> list[str]:
    if syntax:
        return ["## Tool protocol", _CHAT_PROTOCOL, _fenced("text", syntax.example), _SANDBOX]
    return ["## Tool protocol", f"{_PROTOCOL}\n{_SANDBOX}", _calls(agent_config.tools)] if agent_config.tools else []


def _calls(tools: Sequence[str]) -> str:
    def usage(name: str) -> str:
        named = f'<tool>{{"name": {json.dumps(name)}, "arguments": {{...}}}}</tool>'
        return named if markup.call_tag(name) == "tool" else f"<{name}>...</{name}>"

    return _fenced("text", "\n".join(map(usage, tools)))


def _fenced(language: str, text: str) -> str:
    """The fence is longer than any in `text`, so a system prompt cannot close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"
