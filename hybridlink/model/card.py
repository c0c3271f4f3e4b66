"""An export's model card describes the agent, its results and its training, and shows how to run it."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

import yaml

from hybridlink import markup
from hybridlink.model.call_syntax import HERMES, syntax_of
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.schemas import BUILT_IN, tool_schemas
from hybridlink.utils.published import public_name
from hybridlink.utils.results import results_table

_LIMIT = """\
Latent thinking needs the link in `hybridlink.safetensors` and a runtime that feeds it back. These servers, and
transformers without `trust_remote_code=True`, load only the backbone and **cannot think latently**. There the model
thinks in text, so results with latent steps or drafts do not apply to them."""
_WITHOUT_LINK = "This is a HybridLink agent without its link: a plain model, which thinks and acts in text."
_ADAPTER = "This LoRA adapter turns its base model into a HybridLink agent that thinks and acts in text."
_MERGING = """\
This HybridLink agent thinks in merged chunks of tokens and acts in text. In a thought, the backbone chooses a token,
and a small lookahead link continues it while its confidence is at least {confidence:g}, up to {tokens} tokens in all.
The chunk is merged into one vector, which costs one forward pass and one position of the KV cache. The backbone does
not check merged tokens, so a lower `confidence`, which `generate` and HybridLink both take, trades accuracy for fewer
passes."""
_DRAFTS = """\
In text, its lookahead link drafts the next tokens, and HybridLink keeps those that the backbone's next pass confirms.
This speculative decoding saves passes and does not change the model's choices."""
_CUSTOM_GENERATE = """\
`trust_remote_code=True` replaces `generate` with [`custom_generate/generate.py`](custom_generate/generate.py). In the
ids that it returns, the first `<latent>` opens a span, and each further one ends a latent step."""
_DENSITIES = "A latent step stands for {} tokens: the first, unless you pass `density=` to `apply_chat_template`."
_COLUMNS = "`text`, `latent`, `passes`, `KV` and `calls` are means per problem. A pass is one run of the backbone."
_PROTOCOL = """\
The agent calls a tool in its text, and generation has to stop at the closing tag. Append `<result>OUTPUT</result>`,
with no role marker or line break, and generate again. In OUTPUT, write the `<` of the format's own tags as `&lt;`.
A call looks like:"""
_SANDBOX = "**Run code that the model writes only in a sandbox.**"
_CHAT_PROTOCOL = """\
The agent is in the chat format: it replies in plain text, and calls tools as its chat template writes them. Give their
JSON schemas to `apply_chat_template`, and read a reply with `tokenizer.parse_response`. Append the results to the ids,
as the snippet does: applying the template again may lose the earlier thoughts. A call looks like:"""
_PROMPT = """\
import re

import torch
{peft}from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

name = {name!r}
tokenizer = AutoTokenizer.from_pretrained(name)
{loading}
messages = [{{"role": "user", "content": {question!r}}}]
{tools}ids = tokenizer.apply_chat_template({given}, add_generation_prompt=True, return_tensors="pt")["input_ids"]
start, cache = ids.size(1), DynamicCache(config=model.config)
"""
_ADAPTER_LOADING = """\
base = AutoModelForCausalLM.from_pretrained({base!r}, dtype={dtype})
base.resize_token_embeddings({rows})
model = PeftModel.from_pretrained(base, name)"""
_TOOL_LOOP = """\
for _ in range(6):
    seen = ids.size(1)
    {generate}
    call = re.search(r"<({calls})>(.*)</\\1>", tokenizer.decode(ids[0, seen:]), re.DOTALL)
    if not call:
        break
    output = input(f"{{call[0]}} gives: ")  # put your tools here
    output = re.sub(r"<(?=/?(?:{tags})>)", "&lt;", output)
    result = tokenizer.encode(f"<result>{{output}}</result>", add_special_tokens=False, split_special_tokens=True)
    ids = torch.cat([ids, torch.tensor([result])], dim=1)
"""
_CHAT_LOOP = """\
control = re.compile("|".join(re.escape(token) for token in tokenizer.get_added_vocab() if token[0] in "<["))
for _ in range(6):
    seen = ids.size(1)
    {generate}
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
_METHODS = {
    "text": "thinks in text",
    "verified": "thinks in text, with the link's drafts",
    "ngram": "thinks in text, with n-gram drafts",
    "hybrid": "thinks latently",
}
_SHOWN_ELSEWHERE = ("stage", "model", "local_model", "system_prompt")


class Card:
    def __init__(
        self, model: HybridModel, results: Sequence[dict[str, Any]], question: str | None, text_only: bool
    ) -> None:
        """The `results` were measured on these weights. With `text_only`, the export has no link."""
        assert model.agent_config is not None
        self._config, self._results, self._text_only = model.agent_config, results, text_only
        self._question = question or "YOUR QUESTION"
        self._syntax = syntax_of(model.renderer) if self._config.format == "chat" else None
        self._table = {"rows": len(model.head.weight), "dtype": model.head.weight.dtype}
        self._tags = [*dict.fromkeys(map(markup.call_tag, self._config.tools))]
        stored = {schema["function"]["name"] for schema in self._config.tool_schemas}
        others = [name for name in self._config.tools if name not in stored]
        self._schemas = [*self._config.tool_schemas, *tool_schemas(others)]
        self.base: str | None = None  # The export is an adapter for this model, if this is set.

    def text(self, name: str) -> str:
        recipe = self._config.recipe
        header: dict[str, Any] = {"library_name": "peft" if self.base else "transformers", "tags": ["hybridlink"]}
        header["pipeline_tag"] = "text-generation"
        if recipe and not recipe[0].get("local_model") and self.base in (None, recipe[0]["model"]):
            header["base_model"] = recipe[0]["model"]
        sections = [
            f"---\n{yaml.safe_dump(header)}---",
            f"# {name}",
            self._description(),
            *self._task(),
            "## Results",
            _results(self._results, name),
            "## With transformers",
            _fenced("sh", "pip install torch 'transformers>=5.19'" + " peft" * bool(self.base)),
            _fenced("python", self._snippet(name)),
            "The chat template supplies the trained system prompt, unless the messages start with one.",
            *([] if self._text_only else self._with_link(name)),
            *([] if self.base else self._servers(name)),
            *self._protocol(),
            "## Training",
            *_training(recipe),
            'The method is from "Hybrid Reasoning Agents" (Zou et al., arXiv 2610.18861).',
            "The licence of the base model applies.",
        ]
        return "\n\n".join(sections) + "\n"

    def _description(self) -> str:
        config = self._config
        if self.base:
            return _ADAPTER
        if self._text_only:
            return _WITHOUT_LINK
        if config.text_only:
            return "This HybridLink agent thinks and acts in text." + f" {_DRAFTS}" * bool(config.lookahead)
        if not config.lookahead:
            return "This HybridLink agent thinks in latent space and acts in text."
        return f"{_MERGING.format(tokens=config.tokens_per_thought, confidence=config.confidence)}\n\n{_DRAFTS}"

    def _task(self) -> list[str]:
        sections = []
        if self._config.system_prompt:
            sections += ["Its system prompt is:", _fenced("text", self._config.system_prompt)]
        described = {schema["function"]["name"]: schema["function"].get("description") for schema in self._schemas}
        if tools := dict.fromkeys(self._config.tools) | described:
            lines = (": ".join(filter(None, [name, " ".join((text or "").split())])) for name, text in tools.items())
            sections += ["It was trained with these tools:", _fenced("text", "\n".join(lines))]
        return ["## Task", *sections] if sections else []

    def _snippet(self, name: str) -> str:
        syntax, options = self._syntax, "past_key_values=cache, do_sample=False"
        if self._text_only:  # transformers' own `generate` has to be told the budget, and where a call ends.
            stops = f", stop_strings={[f'</{tag}>' for tag in self._tags]}, tokenizer=tokenizer"
            options += ", max_new_tokens=4096" + stops * bool(self._tags and not syntax)
        generate = f"ids = model.generate(ids, {options})"
        if syntax:
            loop = _CHAT_LOOP.format(generate=generate, opening=syntax.results_opening, end=syntax.end_token)
        elif self._tags:
            escaped = "|".join(["think", "latent", "result", "answer", *markup.CALL_TAGS])
            loop = _TOOL_LOOP.format(generate=generate, calls="|".join(self._tags), tags=escaped)
        else:
            loop = f"{generate}\n"
        trust = "" if self._text_only else ", trust_remote_code=True"
        loading = f"model = AutoModelForCausalLM.from_pretrained(name{trust})"
        prompt = _PROMPT.format(
            name=name,
            peft="from peft import PeftModel\n" * bool(self.base),
            loading=_ADAPTER_LOADING.format(base=self.base, **self._table) if self.base else loading,
            question=self._question,
            tools=f"tools = {self._schemas!r}\n" * bool(syntax),
            given="messages, tools" if syntax else "messages",
        )
        reply = "tokenizer.decode(ids[0, start:])"
        shown = reply if self._text_only else f're.sub("(<latent>)+", "<latent>", {reply})'
        return f"{prompt}{loop}print({shown})"

    def _with_link(self, name: str) -> list[str]:
        config = self._config
        tools = ", tools=[...]" * bool({*config.tools} - BUILT_IN.keys())
        remark = "  # put your functions here, or pass environment=" * bool(tools)
        loading = f"agent = Agent.from_pretrained({name!r}{tools}){remark}"
        densities = ", ".join(map(str, config.densities))
        return [
            _CUSTOM_GENERATE + " That step's merged tokens come before it." * bool(config.lookahead),
            *[_DENSITIES.format(densities)] * (len(config.densities) > 1),
            "## With HybridLink",
            "HybridLink adds the sandbox, search, batching, vLLM and an OpenAI-compatible server. In its checkout:",
            _fenced("sh", "pip install ."),
            _fenced("python", f"from rollout import Agent\n\n{loading}\nprint(agent.run({self._question!r}).output)"),
        ]

    def _servers(self, name: str) -> list[str]:
        is_hermes = bool(self._syntax and self._syntax.response_template is HERMES)
        commands = [
            f"vllm serve {shlex.quote(name)}" + " --enable-auto-tool-choice --tool-call-parser hermes" * is_hermes,
            "convert_hf_to_gguf.py FOLDER --outfile agent.gguf && llama-server -m agent.gguf",
        ]
        limit = [] if self._text_only or self._config.text_only else [_LIMIT]
        return ["## With vLLM's server or llama.cpp", _fenced("sh", "\n".join(commands)), *limit]

    def _protocol(self) -> list[str]:
        def usage(name: str) -> str:
            named = f'<tool>{{"name": {json.dumps(name)}, "arguments": {{...}}}}</tool>'
            return named if markup.call_tag(name) == "tool" else f"<{name}>...</{name}>"

        calls = self._syntax.example if self._syntax else "\n".join(map(usage, self._config.tools))
        protocol = _CHAT_PROTOCOL if self._syntax else _PROTOCOL
        return ["## Tool protocol", protocol, _fenced("text", calls), _SANDBOX] if calls else []


def _results(results: Sequence[dict[str, Any]], name: str) -> str:
    if not results:
        return "No evaluation of these weights was given to the export."
    table = results_table([result | {"model": name, "task": public_name(result["task"])} for result in results])
    used = {result["method"] for result in results}
    methods = "".join(f" The method `{method}` {meaning}." for method, meaning in _METHODS.items() if method in used)
    return f"{table}\n\n{_COLUMNS}{methods}"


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


def _fenced(language: str, text: str) -> str:
    """The fence is longer than any in `text`, so a system prompt cannot close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"
