"""The model card of an export."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from hybridlink.model.hybrid import AgentConfig
from hybridlink.utils.results import read_results, results_table

_LIMIT = """\
Latent thinking needs the link in `hybridlink.safetensors` and a runtime that feeds it back. Runtimes without it, such
as llama.cpp, Ollama or `transformers.generate`, load the backbone but **cannot think latently**: they write text in
spans that were trained to hold vectors, so the results here do not apply to them."""
_TEXT_ONLY = "This is a text-only agent. Its link is untrained, and it cannot think latently in any runtime."


def results_for(summary: Path, fingerprint: str) -> list[dict[str, Any]]:
    """The results in an evaluation's summary that were measured on these very weights."""
    return [result for result in read_results(summary) if result.get("fingerprint") == fingerprint]


def model_card(agent_config: AgentConfig, name: str, results: Sequence[dict[str, Any]]) -> str:
    header: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["hybridlink"]}
    if agent_config.recipe and not agent_config.recipe[0].get("local_model"):
        header["base_model"] = agent_config.recipe[0]["model"]
    thinks = "thinks in text" if agent_config.text_only else "thinks in latent space"
    table = results_table([result | {"model": name} for result in results])
    table += "\n\n`text`, `latent`, `passes` and `calls` are means per problem; a pass is a token or a latent step."
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {name}",
        f"A HybridLink agent that {thinks} and acts in text. Tools: {', '.join(agent_config.tools) or 'none'}.",
        "## How to run",
        _fenced(
            "python",
            f"from rollout import Agent\n\nprint(Agent.from_pretrained({name!r}).run('What is 37 * 43?').output)",
        ),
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


def _fenced(language: str, text: str) -> str:
    """The fence is longer than any in `text`, so a system prompt cannot close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"
