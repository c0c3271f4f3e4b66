"""These parts of an export let it run without HybridLink: with its own `generate`, or safely as a plain model."""

import importlib.util
import re
from pathlib import Path

from torch import Tensor

from hybridlink import markup
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.span_rows import SpanRows
from hybridlink.model.weights import LINK_PREFIX
from hybridlink.utils.files import write_json

_OUR_IMPORT = re.compile(r"^from (hybridlink[\w.]*\.(\w+)) import", re.MULTILINE)


def hide_span_tokens(model: HybridModel) -> dict[str, Tensor]:
    """Change the LM head so that it never opens a span. Return the further weights that `save_model` must store."""
    renderer = model.renderer
    rows = SpanRows.hide(model.head.weight, [renderer.latent, renderer.end_latent], renderer.size)
    return {LINK_PREFIX + name: tensor for name, tensor in rows.tensors().items()}


def write_generate(model: HybridModel, folder: Path) -> None:
    """Write the export's `custom_generate` folder: the settings, `generate.py`, and our modules that it imports."""
    renderer, agent_config = model.renderer, model.agent_config
    assert agent_config is not None
    tags = [*(f"</{tag}>" for tag in markup.CALL_TAGS), markup.RESULT]
    settings = {
        "anchors": renderer.anchors,
        "never_sampled": [renderer.anchors[markup.ANCHORS.index(name)] for name in agent_config.untrained_anchors],
        "vocabulary": renderer.size,
        "context": model.max_context,
        "stop_ids": sorted(renderer.stop_ids),
        "stop_tags": tags if agent_config.tools and agent_config.format == "paper" else [],
        "reply_opening": renderer.reply_opening() or "\n",
        **agent_config.model_dump(mode="json", include={"span", "text_only", "tokens_per_thought", "lookahead"}),
        "confidence": agent_config.confidence,
    }
    write_json(folder / "settings.json", settings)
    source = _source("hybridlink.model.custom_generate")
    for module, name in _OUR_IMPORT.findall(source):
        (folder / f"{name}.py").write_text(_source(module), encoding="utf-8")
    (folder / "generate.py").write_text(_OUR_IMPORT.sub(r"from .\2 import", source), encoding="utf-8")


def _source(module: str) -> str:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    return Path(spec.origin).read_text(encoding="utf-8")
