"""An export's model card describes the agent, its results and its training, and shows how to run it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from hybridlink import markup
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.call_syntax import CallSyntax
from hybridlink.model.schemas import tool_schemas
from hybridlink.utils.published import public_name
from hybridlink.utils.results import results_table

_LIMIT = """\
Latent thinking needs the link in `hybridlink.safetensors` and a runtime that feeds it back. Runtimes without it, such
as llama.cpp, Ollama or transformers without `trust_remote_code=True`, load the backbone but **cannot think latently**.
There the model never opens a span and thinks in text, so results with latent steps do not apply to them."""
_TEXT_ONLY = "This is a text-only agent. Its link is untrained, and it cannot think latently in any runtime."
_DRAFTS_ONLY = "Only HybridLink drafts with the link. Other runtimes give the same replies, with a pass for each token."
_WITHOUT_LINK = """\
This is the text-only export of a HybridLink agent. It is a plain model, which thinks and acts in text in any runtime
and needs no custom code. The chat template supplies the trained system prompt, unless the messages start with one."""
_MERGING = """\
In a thought, the backbone chooses a token, and a small lookahead link continues it while its confidence is at least
{confidence:g}, up to {tokens} tokens in all. The chunk is merged into one vector, which costs one forward pass and one
position of the KV cache. The backbone does not check merged tokens, so a lower `confidence`, which `generate` and
HybridLink both take, trades accuracy for fewer passes."""
_DRAFTS = """\
In text, its lookahead link drafts the next tokens, and HybridLink keeps those that the backbone's next pass confirms.
This speculative decoding saves passes and does not change the model's choices."""
_CUSTOM_GENERATE = """\
`trust_remote_code=True` replaces `generate` with [`custom_generate/generate.py`](custom_generate/generate.py). In the
ids that it returns, the first `<latent>` opens a span, and each further one ends a latent step{merged}.
The chat template supplies the trained system prompt, unless the messages start with one."""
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
_QUESTIONS = {"paper": "What is 37 * 43?", "chat": "What can you help me with?"}
_SHOWN_ELSEWHERE = ("stage", "model", "local_model", "system_prompt")


@dataclass(frozen=True)
class Card:
    agent_config: AgentConfig  # Its recipe has passed the allow-list.
    results: Sequence[dict[str, Any]]  # These were measured on the exported weights.
    syntax: CallSyntax | None = None  # Only an agent in the chat format has one.
    question: str | None = None
    without_link: bool = False

    def text(self, name: str) -> str:
        agent_config, syntax = self.agent_config, self.syntax
        header: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation"}
        header["tags"] = ["hybridlink"]
        if agent_config.recipe and not agent_config.recipe[0].get("local_model"):
            header["base_model"] = agent_config.recipe[0]["model"]
        question = self.question or _QUESTIONS[agent_config.format]
        snippet = _snippet(agent_config, syntax, name, question)
        run = f"from rollout import Agent\n\nprint(Agent.from_pretrained({name!r}).run({question!r}).output)"
        merged = ", which follows the tokens that it merged" * bool(agent_config.lookahead)
        with_link = [
            _CUSTOM_GENERATE.format(merged=merged),
            *_densities(agent_config.densities),
            "## With HybridLink",
            "HybridLink adds the sandbox, search, batching, vLLM and an OpenAI-compatible server. In its checkout:",
            _fenced("sh", "pip install ."),
            _fenced("python", run),
            "## Limits",
            _limit(agent_config),
        ]
        sections = [
            f"---\n{yaml.safe_dump(header)}---",
            f"# {name}",
            _WITHOUT_LINK if self.without_link else _description(agent_config),
            *_task(agent_config),
            "## Results",
            _results(self.results, name),
            "## With transformers",
            _fenced("sh", "pip install torch 'transformers>=5.19'"),
            _fenced("python", _for_plain_model(snippet, agent_config) if self.without_link else snippet),
            *([] if self.without_link else with_link),
            *_protocol(agent_config, syntax),
            "## Training",
            *_training(agent_config.recipe),
            'The method is from "Hybrid Reasoning Agents" (Zou et al., arXiv 2610.18861).',
            "The licence of the base model applies.",
        ]
        return "\n\n".join(sections) + "\n"


def _description(agent_config: AgentConfig) -> str:
    if not agent_config.lookahead:
        thinks = "in text" if agent_config.text_only else "in latent space"
        return f"This HybridLink agent thinks {thinks} and acts in text."
    if agent_config.text_only:
        return f"This HybridLink agent thinks and acts in text. {_DRAFTS}"
    merging = _MERGING.format(tokens=agent_config.tokens_per_thought, confidence=agent_config.confidence)
    return f"This HybridLink agent thinks in merged chunks of tokens and acts in text. {merging}\n\n{_DRAFTS}"


def _limit(agent_config: AgentConfig) -> str:
    if not agent_config.text_only:
        return _LIMIT
    return _DRAFTS_ONLY if agent_config.lookahead else _TEXT_ONLY


def _task(agent_config: AgentConfig) -> list[str]:
    sections = []
    if agent_config.system_prompt:
        sections += ["Its system prompt is:", _fenced("text", agent_config.system_prompt)]
    described = {schema["function"]["name"]: schema["function"].get("description") for schema in _schemas(agent_config)}
    if tools := dict.fromkeys(agent_config.tools) | described:
        lines = (": ".join(filter(None, [name, " ".join((text or "").split())])) for name, text in tools.items())
        sections += ["It was trained with these tools:", _fenced("text", "\n".join(lines))]
    return ["## Task", *sections] if sections else []


def _schemas(agent_config: AgentConfig) -> list[dict[str, Any]]:
    """Return the schemas that the model saw in training, and those of its other built-in tools."""
    stored = {schema["function"]["name"] for schema in agent_config.tool_schemas}
    return [*agent_config.tool_schemas, *tool_schemas([name for name in agent_config.tools if name not in stored])]


def _results(results: Sequence[dict[str, Any]], name: str) -> str:
    if not results:
        return "These weights have not been evaluated."
    table = results_table([result | {"model": name, "task": public_name(result["task"])} for result in results])
    return (
        f"{table}\n\n`text`, `latent`, `passes` and `calls` are means per problem. A pass is one run of the backbone."
    )


def _training(recipe: Sequence[dict[str, Any]]) -> list[str]:
    if not recipe:
        return ["It was not recorded."]
    runs = [
        {"stage": run.get("stage"), "model": run.get("model")}
        | {key: value for key, value in run.get("non_default", run).items() if key not in _SHOWN_ELSEWHERE}
        for run in recipe
    ]
    listing = yaml.safe_dump(runs, sort_keys=False)
    return ["These runs trained it. A setting that is not shown had its default.", _fenced("yaml", listing)]


def _densities(densities: Sequence[int]) -> list[str]:
    if len(densities) < 2:
        return []
    return [
        f"A latent step can stand for {', '.join(map(str, densities))} tokens of reasoning; the first is the default. "
        f"For fewer steps, pass `density={densities[-1]}` to `apply_chat_template`."
    ]


def _snippet(agent_config: AgentConfig, syntax: CallSyntax | None, name: str, question: str) -> str:
    if syntax:
        tools = _CHAT_TOOLS.format(schemas=_schemas(agent_config))
        loading = _LOADING.format(name=name, question=question, tools=tools, given="messages, tools")
        return loading + _CHAT_LOOP.format(opening=syntax.results_opening, end=syntax.end_token) + _PRINTING
    loop = _TOOL_LOOP.format(
        calls="|".join(markup.CALL_TAGS), tags="|".join(["think", "latent", "result", "answer", *markup.CALL_TAGS])
    )
    loading = _LOADING.format(name=name, question=question, tools="", given="messages")
    return loading + (loop if agent_config.tools else _ONE_ROUND) + _PRINTING


def _for_plain_model(snippet: str, agent_config: AgentConfig) -> str:
    """transformers' own `generate` has to be told the budget, and in the paper's format where a call ends."""
    options = "do_sample=False, max_new_tokens=4096"
    if agent_config.tools and agent_config.format == "paper":
        options += f", stop_strings={[f'</{tag}>' for tag in markup.CALL_TAGS]}, tokenizer=tokenizer"
    snippet = snippet.replace(_PRINTING, "print(tokenizer.decode(ids[0, start:]))\n")
    return snippet.replace(", trust_remote_code=True", "").replace("do_sample=False", options)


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
