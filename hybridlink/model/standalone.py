"""These parts of an export let it run without HybridLink: with its own `generate`, or safely as a plain model."""

import inspect
import re
import sys
from pathlib import Path

from torch import nn
from transformers import AddedToken

from hybridlink import markup
from hybridlink.model import custom_generate
from hybridlink.model.call_syntax import syntax_of
from hybridlink.model.chat_template import with_system_prompt
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.span_rows import SpanRows
from hybridlink.utils.files import write_json

_OUR_IMPORT = re.compile(r"^from (hybridlink[\w.]*\.(\w+)) import", re.MULTILINE)


def make_plain(model: HybridModel) -> SpanRows:
    """Change `model` so that a runtime that knows nothing of HybridLink gives our text mode. Return the true rows."""
    renderer, tokenizer, agent_config = model.renderer, model.renderer.tokenizer, model.agent_config
    assert agent_config is not None
    hidden = sorted({renderer.latent, renderer.end_latent, *_untrained(model)})
    if model.tied and {*hidden} & {*renderer.prompt("", agent_config.system_prompt).ids}:
        # The prompt needs the input embeddings of these tokens, which would change with the LM head's rows.
        model.head.weight = model.backbone.get_output_embeddings().weight = nn.Parameter(model.head.weight.clone())
        model.tied = False
    model.generation_config.suppress_tokens = hidden
    model.generation_config.eos_token_id = sorted(renderer.stop_ids)
    if not renderer.channel:  # Servers drop special tokens from a reply, which would leave the reasoning unmarked.
        tokenizer.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in markup.ANCHORS[:2]])
    syntax = syntax_of(renderer) if agent_config.format == "chat" else None
    if syntax:
        tokenizer.response_template = syntax.full_response_template()
    tokenizer.chat_template = with_system_prompt(
        renderer, agent_config.system_prompt, bool(syntax and not syntax.own), agent_config.densities
    )
    return SpanRows.hide(model.head.weight, hidden, renderer.size)


def _untrained(model: HybridModel) -> list[int]:
    assert model.agent_config is not None
    return [model.renderer.anchors[markup.ANCHORS.index(name)] for name in model.agent_config.untrained_anchors]


def write_generate(model: HybridModel, folder: Path) -> None:
    """Write the export's `custom_generate` folder: the settings, `generate.py`, and our modules that it imports."""
    renderer, agent_config = model.renderer, model.agent_config
    assert agent_config is not None
    tags = [*(f"</{tag}>" for tag in markup.CALL_TAGS), markup.RESULT]
    settings = {
        "anchors": renderer.anchors,
        "never_sampled": _untrained(model),
        "vocabulary": renderer.size,
        "context": model.max_context,
        "stop_ids": sorted(renderer.stop_ids),
        "stop_tags": tags if agent_config.tools and agent_config.format == "paper" else [],
        "reply_opening": renderer.reply_opening() or "\n",
        **agent_config.model_dump(mode="json", include={"span", "text_only", "tokens_per_thought", "lookahead"}),
        "confidence": agent_config.confidence,
    }
    write_json(folder / "settings.json", settings)
    source = inspect.getsource(custom_generate)
    for module, name in _OUR_IMPORT.findall(source):
        (folder / f"{name}.py").write_text(inspect.getsource(sys.modules[module]), encoding="utf-8")
    (folder / "generate.py").write_text(_OUR_IMPORT.sub(r"from .\2 import", source), encoding="utf-8")
