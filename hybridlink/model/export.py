"""`hybridlink export`: a folder for the Hugging Face Hub, from any checkpoint."""

import argparse
import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybridlink import markup
from hybridlink.errors import InputError
from hybridlink.utils.console import log
from hybridlink.utils.digests import weights_digest
from hybridlink.utils.files import new_folder, write_json

if TYPE_CHECKING:
    from hybridlink.model.hybrid import HybridModel


def export(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    """Write a checkpoint as a Hub folder with a model card, and push it if asked."""
    parser.add_argument("--model", required=True, help="checkpoint, run folder or Hub id")
    parser.add_argument("--out", type=Path, help="folder to write; optional with --push")
    parser.add_argument("--push", metavar="REPO", help="upload to this repository, such as you/my-agent")
    parser.add_argument("--public", action="store_true", help="the repository is private unless this is given")
    parser.add_argument("--results", type=Path, help="summary.json for the card (default: RUN/eval/summary.json)")
    parser.add_argument("--system-prompt", help="store this one, for a checkpoint that has none or another")
    parser.add_argument("--tools", action="append", metavar="NAME,...", help="store these in place of the checkpoint's")
    parser.add_argument("--max-shard-size", default="5GB", help="of a weight file (default: 5GB)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in --out")
    args = parser.parse_args(argv)
    if not (args.out or args.push):
        parser.error("give --out, --push or both")
    if not re.fullmatch(r"[1-9]\d*[KMGT]B", args.max_shard_size):
        parser.error("--max-shard-size should look like 5GB or 500MB")
    if args.out and args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        if not ((args.out / "hybridlink.json").exists() and (args.out / "README.md").exists()):
            raise InputError(f"--out {args.out} exists and is not an earlier export; name a new folder")
        if not args.overwrite:
            raise InputError(f"--out {args.out} holds an earlier export; pass --overwrite to replace it")
    changes: dict[str, Any] = {} if args.system_prompt is None else {"system_prompt": args.system_prompt}
    if args.tools:
        changes["tools"] = tuple(dict.fromkeys(re.findall(r"[^,\s]+", ",".join(args.tools))))
    with ExitStack() as stack:
        out = args.out or Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
        write_export(args.model, out, args.push, args.results, args.max_shard_size, changes)
        if args.out:
            log.info("Wrote %s", out)
        if args.push:
            push(out, args.push, args.public)


def write_export(
    name: str, out: Path, repository: str | None, results: Path | None, shard_size: str, changes: dict[str, Any]
) -> None:
    """`changes` replace fields of the agent config."""
    from hybridlink.model.call_syntax import syntax_of
    from hybridlink.model.card import model_card, results_for
    from hybridlink.model.chat_template import with_system_prompt
    from hybridlink.model.checkpoint import load_model, locate, read_agent_config, save_model
    from hybridlink.model.weights import plain_parameters

    folder = locate(name)
    agent_config = read_agent_config(folder)
    if agent_config is None:
        raise InputError(f"model {name} is not a HybridLink checkpoint")
    beside = folder.parent / "eval" / "summary.json"
    rows = results_for(results or beside, weights_digest(folder)) if results or beside.exists() else []
    if results and not rows:
        raise InputError(f"--results {results} has no result for these weights; evaluate {name} first")
    if any(getattr(agent_config, key) != value for key, value in changes.items()) and not results:
        rows = []  # they may have been measured under the checkpoint's own prompt and tools
    model = load_model(folder, "cpu", dtype="auto")
    model.agent_config = agent_config = agent_config.model_copy(update=changes)
    with new_folder(out) as partial:
        _write_custom_generate(model, partial / "custom_generate")
        tokenizer = model.renderer.tokenizer
        if syntax := syntax_of(model.renderer) if agent_config.format == "chat" else None:
            tokenizer.response_template = syntax.full_response_template()
        tokenizer.chat_template = with_system_prompt(
            model.renderer, agent_config.system_prompt, bool(syntax and not syntax.own), agent_config.densities
        )
        save_model(model, {key: value.data for key, value in plain_parameters(model).items()}, partial, shard_size)
        card = model_card(agent_config, repository or out.name, rows, syntax)
        (partial / "README.md").write_text(card, encoding="utf-8")


def _write_custom_generate(model: "HybridModel", folder: Path) -> None:
    renderer, agent_config = model.renderer, model.agent_config
    assert agent_config is not None
    tags = [*(f"</{tag}>" for tag in markup.CALL_TAGS), markup.RESULT]
    settings = {
        "anchors": renderer.anchors,
        "vocabulary": renderer.size,
        "context": model.max_context,
        "stop_ids": sorted(renderer.stop_ids),
        "stop_tags": tags if agent_config.tools and agent_config.format == "paper" else [],
        "reply_opening": renderer.reply_opening() or "\n",
        "span": agent_config.span.model_dump(),
        "text_only": agent_config.text_only,
    }
    write_json(folder / "settings.json", settings)
    shutil.copyfile(Path(__file__).with_name("custom_generate.py"), folder / "generate.py")


def push(folder: Path, repository: str, public: bool) -> None:
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        repository = hub.create_repo(repository, private=not public, exist_ok=True).repo_id
        if not public and not hub.model_info(repository).private:
            raise InputError(f"{repository} exists and is public; pass --public to push there all the same")
        # Shards of an earlier push would otherwise be loaded in place of the new ones.
        stale = ["model*.safetensors", "model.safetensors.index.json"]
        hub.upload_folder(repo_id=repository, folder_path=folder, commit_message="Upload agent", delete_patterns=stale)
    except InputError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"--push {repository}: {reason}. Are you logged in (`hf auth login`)?") from None
    log.info("Pushed to %s (%s)", repository, "public" if public else "private")
