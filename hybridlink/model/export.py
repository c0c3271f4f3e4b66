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
    "adapter_config.json", "adapter_model.safetensors", _MARKER, _TEXT_ONLY_MARKER,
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
    parser.add_argument("--adapter", action="store_true", help="write that plain model as a PEFT adapter (LoRA only)")
    parser.add_argument("--base", metavar="MODEL", help="the adapter's base (default: where training started)")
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
    adapter: bool = False,
    base: str | os.PathLike[str] | None = None,
    max_shard_size: str = "5GB",
    overwrite: bool = False,
) -> None:
    """Write a checkpoint to `out` as a Hub folder with a model card, and upload it to the repository `push`."""
    if not (out or push):
        raise InputError("give --out, --push or both")
    if not re.fullmatch(r"[1-9]\d*[KMGT]B", max_shard_size):
        raise InputError("--max-shard-size should look like 5GB or 500MB")
    if base and not adapter:
        raise InputError("--base has no effect without --adapter")
    folder = Path(out) if out else None
    if folder:
        marker = _TEXT_ONLY_MARKER if (folder / _TEXT_ONLY_MARKER).exists() else _MARKER
        check_folder(folder, OWN_FILES, marker, overwrite, "an earlier export")

    # These load torch, so they are imported only once the options have passed.
    from hybridlink.model import checkpoint
    from hybridlink.model.adapter import write_adapter
    from hybridlink.model.card import Card
    from hybridlink.model.standalone import make_plain, write_generate
    from hybridlink.model.weights import LINK_PREFIX, plain_parameters

    source, text_only = checkpoint.locate(os.fspath(model)), text_only or adapter
    if not (trained := checkpoint.read_agent_config(source)):
        raise InputError(f"model {model} is not a HybridLink checkpoint")
    changes: dict[str, Any] = {} if system_prompt is None else {"system_prompt": system_prompt}
    if tools:
        schemas = tuple(schema for schema in trained.tool_schemas if schema["function"]["name"] in tools)
        changes |= {"tools": tuple(dict.fromkeys(tools)), "tool_schemas": schemas}
    agent_config = trained.model_copy(update=changes)
    # The results beside a checkpoint were measured under its own prompt and tools.
    rows = _results(source, Path(results) if results else None, text_only) if results or agent_config == trained else []
    loaded = checkpoint.load_model(source, "cpu", dtype="auto")
    loaded.agent_config = agent_config
    card = Card(loaded, rows, question, text_only)
    with ExitStack() as stack:
        folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
        with replacing_own(folder, OWN_FILES) as partial:
            if not text_only:
                write_generate(loaded, partial / "custom_generate")
            weights = {LINK_PREFIX + key: value for key, value in make_plain(loaded).tensors().items()}
            if adapter:
                card.base = write_adapter(loaded, os.fspath(base) if base else None, partial)
                loaded.renderer.tokenizer.save_pretrained(partial)
                checkpoint.write_agent_config(agent_config, partial)
            else:
                weights |= {key: value.data for key, value in plain_parameters(loaded).items()}
                checkpoint.save_model(loaded, weights, partial, max_shard_size)
            if text_only:
                (partial / checkpoint.LINK_FILE).unlink(missing_ok=True)
                (partial / checkpoint.PROFILE_FILE).rename(partial / _TEXT_ONLY_MARKER)
            write_text(partial / "README.md", [card.text(push or folder.resolve().name)])
        if out:
            log.info("Wrote %s", folder)
        if push:
            _push(folder, push, public, card)


def _results(checkpoint: Path, given: Path | None, text_only: bool) -> list[dict[str, Any]]:
    """Return the results of this very checkpoint, from the `given` summary or else from the one in its run folder."""
    summary = given or checkpoint.parent / "eval" / "summary.json"
    rows = read_results(summary) if given or summary.exists() else []
    rows = [row for row in rows if measured_on(row, checkpoint) and (not text_only or _is_plain_text(row))]
    if given and not rows:
        raise InputError(f"--results {given} has no result for this checkpoint{' in text' * text_only}; evaluate it")
    return rows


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
