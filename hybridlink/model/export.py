"""`hybridlink export` makes a folder for the Hugging Face Hub from any checkpoint."""

import argparse
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridlink.errors import InputError
from hybridlink.utils.console import log
from hybridlink.utils.digests import measured_on
from hybridlink.utils.files import write_text
from hybridlink.utils.outputs import check_folder, own_files, replacing_own
from hybridlink.utils.results import read_results

if TYPE_CHECKING:
    from hybridlink.model.card import Card

# One of these tells an export from a checkpoint, or from any other model folder.
_MARKER, _TEXT_ONLY_MARKER = "custom_generate/settings.json", "hybridlink-text-only.json"
# An export may write these files. Any other file in its folder is the user's, and is neither replaced nor uploaded.
OWN_FILES = (
    "README.md", "config.json", "generation_config.json", "hybridlink.json", "hybridlink.safetensors",
    "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json",
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja",
    _MARKER, _TEXT_ONLY_MARKER,
    *(f"custom_generate/{module}.py" for module in ("generate", "lookahead", "paper", "span_rows")),
)  # fmt: skip


def export(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Write a checkpoint as a Hub folder with a model card, and push it if asked."""
    parser.add_argument("--model", required=True, help="checkpoint, run folder or Hub id")
    parser.add_argument("--out", type=Path, help="folder to write; optional with --push")
    parser.add_argument("--push", metavar="REPO", help="upload to this repository, such as you/my-agent")
    parser.add_argument("--public", action="store_true", help="the repository is private unless this is given")
    parser.add_argument("--results", type=Path, help="summary.json for the card (default: RUN/eval/summary.json)")
    parser.add_argument("--system-prompt", help="store this one, for a checkpoint that has none or another")
    parser.add_argument("--tools", action="append", metavar="NAME,...", help="store these in place of the checkpoint's")
    parser.add_argument("--question", help="an example of the agent's task, for the card's snippets")
    parser.add_argument(
        "--text-only", action="store_true", help="leave out the link: a plain model that thinks in text"
    )
    parser.add_argument("--max-shard-size", default="5GB", help="the limit on a weight file (default: 5GB)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in --out")
    args = parser.parse_args(argv)
    args.tools = re.findall(r"[^,\s]+", ",".join(args.tools or ()))
    export_model(**vars(args))


def export_model(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    push: str | None = None,
    public: bool = False,
    results: str | os.PathLike[str] | None = None,
    system_prompt: str | None = None,
    tools: Sequence[str] | None = None,
    question: str | None = None,
    text_only: bool = False,
    max_shard_size: str = "5GB",
    overwrite: bool = False,
) -> None:
    """Write a checkpoint to `out` as a Hub folder with a model card, and upload it to the repository `push`."""
    if not (out or push):
        raise InputError("give --out, --push or both")
    if not re.fullmatch(r"[1-9]\d*[KMGT]B", max_shard_size):
        raise InputError("--max-shard-size should look like 5GB or 500MB")
    changes: dict[str, Any] = {} if system_prompt is None else {"system_prompt": system_prompt}
    if tools:
        changes["tools"] = tuple(dict.fromkeys(tools))
    with ExitStack() as stack:
        folder = Path(out) if out else Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
        marker = _TEXT_ONLY_MARKER if (folder / _TEXT_ONLY_MARKER).exists() else _MARKER
        check_folder(folder, OWN_FILES, marker, overwrite, "an earlier export")
        summary = Path(results) if results else None
        card = write_export(os.fspath(model), folder, push, summary, max_shard_size, changes, question, text_only)
        if out:
            log.info("Wrote %s", folder)
        if push:
            _push(folder, push, public, card)


def write_export(
    name: str,
    out: Path,
    repository: str | None,
    results: Path | None,
    shard_size: str,
    changes: dict[str, Any],
    question: str | None = None,
    text_only: bool = False,
) -> "Card":
    """Write the folder, and return its card. `changes` replace fields of the agent config."""
    from hybridlink.model.call_syntax import syntax_of
    from hybridlink.model.card import Card
    from hybridlink.model.checkpoint import LINK_FILE, PROFILE_FILE, load_model, locate, read_agent_config, save_model
    from hybridlink.model.standalone import make_plain, write_generate
    from hybridlink.model.weights import LINK_PREFIX, plain_parameters

    folder = locate(name)
    agent_config = read_agent_config(folder)
    if agent_config is None:
        raise InputError(f"model {name} is not a HybridLink checkpoint")
    # The results beside a checkpoint were measured under its own prompt and tools.
    unchanged = all(getattr(agent_config, key) == value for key, value in changes.items())
    beside = folder.parent / "eval" / "summary.json"
    summary = results or (beside if unchanged and beside.exists() else None)
    rows = [row for row in (read_results(summary) if summary else ()) if measured_on(row, folder)]
    rows = [row for row in rows if not text_only or _is_plain_text(row)]
    if results and not rows:
        raise InputError(
            f"--results {results} has no result for this checkpoint{' in text' * text_only}; evaluate {name} first"
        )
    model = load_model(folder, "cpu", dtype="auto")
    model.agent_config = agent_config = agent_config.model_copy(update=changes)
    syntax = syntax_of(model.renderer) if agent_config.format == "chat" else None
    card = Card(agent_config, rows, syntax, question, text_only)
    with replacing_own(out, OWN_FILES) as partial:
        if not text_only:
            write_generate(model, partial / "custom_generate")
        weights = {LINK_PREFIX + key: value for key, value in make_plain(model).tensors().items()}
        weights |= {key: value.data for key, value in plain_parameters(model).items()}
        save_model(model, weights, partial, shard_size)
        if text_only:
            (partial / LINK_FILE).unlink()
            (partial / PROFILE_FILE).rename(partial / _TEXT_ONLY_MARKER)
        write_text(partial / "README.md", [card.text(repository or out.resolve().name)])
    return card


def _is_plain_text(result: dict[str, Any]) -> bool:
    """Tell a result that a runtime without the link can reproduce, which takes a pass for each token."""
    return not result["latent_steps"] and result["forward_passes"] >= result["text_tokens"]


def _push(folder: Path, repository: str, public: bool, card: "Card") -> None:
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        repository = hub.create_repo(repository, private=not public, exist_ok=True).repo_id
        is_private = hub.model_info(repository).private
        if not public and not is_private:
            raise InputError(f"{repository} exists and is public; pass --public to push there all the same")
        if public and is_private:  # Opening it would also publish every earlier commit.
            raise InputError(f"{repository} exists and is private; leave out --public, or open it in its Hub settings")
        write_text(folder / "README.md", [card.text(repository)])  # The Hub has completed a bare name.
        hub.upload_folder(
            repo_id=repository,
            folder_path=folder,
            commit_message="Upload agent",
            allow_patterns=[path.relative_to(folder).as_posix() for path in own_files(folder, OWN_FILES)],
            delete_patterns=list(OWN_FILES),  # The shards of an earlier push would be loaded in place of the new ones.
        )
    except InputError:
        raise
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"--push {repository}: {reason}. Are you logged in (`hf auth login`)?") from None
    log.info("Pushed to %s (%s)", repository, "public" if public else "private")
