"""A checkpoint is an ordinary Hugging Face model folder, plus `hybridlink.safetensors` and `hybridlink.json`."""

import copy
import functools
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict, snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from hybridlink.config.loader import validate
from hybridlink.errors import InputError, check_format_version
from hybridlink.markup import ANCHORS
from hybridlink.model.agent_config import AgentConfig, Link
from hybridlink.model.anchors import add_anchor_tokens, add_anchors, add_missing_rows
from hybridlink.model.backbone import check_supported, context_length, load_backbone
from hybridlink.model.chat_template import without_system_prompt
from hybridlink.model.devices import pick_device, pick_dtype
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.links.paper import HybridLink
from hybridlink.model.renderer import Renderer, configured_stops
from hybridlink.model.span_rows import PREFIX as SPAN_ROWS
from hybridlink.model.span_rows import SpanRows
from hybridlink.model.weights import LINK_PREFIX, checkpoint_layout
from hybridlink.utils.console import log
from hybridlink.utils.files import read_json, write_json, writing_tensors

FORMAT_VERSION = 3
# A checkpoint has the lowest format version that knows all the fields that it uses.
_SINCE = {"format": 2, "densities": 2, "lookahead": 3, "confidence": 3, "untrained_anchors": 3, "tool_schemas": 3}
PROFILE_FILE, LINK_FILE = "hybridlink.json", "hybridlink.safetensors"
LINK_TYPE, LOOKAHEAD_LINK_TYPE = "ln_res_adapter", "lookahead"
_UPSTREAM_LINK, _UPSTREAM_CONFIG = "adapter.pt", "adapter_config.json"
_UPSTREAM_NOTE = (
    "%s is in the layout of the paper's release, which stores no system prompt and no tools; the default is none, and "
    "Python alone. Run `hybridlink import` on it once, which stores both."
)
_INDEX = "model.safetensors.index.json"
_DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]


def locate(name: str | Path, weights: bool = True) -> Path:
    """Return the local folder of a model given as a path, a finished run's folder or a Hub id."""
    path = Path(name)
    if not path.exists():
        patterns = [*_DESCRIPTION, "*.safetensors", _UPSTREAM_LINK] if weights else _DESCRIPTION
        try:
            path = Path(snapshot_download(str(name), allow_patterns=patterns, ignore_patterns=["*/*"]))
        except HFValidationError:
            raise InputError(f"model {name}: no such folder") from None
        except Exception as error:  # The client raises its HTTP library's errors as well as its own.
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"model {name}: no such folder, and the Hub does not give it ({reason})") from None
    for folder in (path, path / "final"):
        if (folder / "config.json").is_file():
            if folder != path:
                _say_which(path)
            return folder
    raise InputError(f"model {name}: no config.json there; name a model folder, such as RUN/final")


@functools.cache
def _say_which(run: Path) -> None:
    """Say once which of a run's checkpoints its folder stands for."""
    other = f" The best on validation is {run / 'best'}." if (run / "best").is_dir() else ""
    log.info("%s is a run, so its last checkpoint is used: %s.%s", run, run / "final", other)


def read_agent_config(folder: Path) -> AgentConfig | None:
    """Return None for a model that was not trained in the hybrid format."""
    if (folder / PROFILE_FILE).exists():
        values = read_json(folder / PROFILE_FILE)
        check_format_version(values.pop("format_version", None), FORMAT_VERSION, folder / PROFILE_FILE)
        if (link := values.pop("link", None)) != (LOOKAHEAD_LINK_TYPE if values.get("lookahead") else LINK_TYPE):
            raise InputError(f"{folder / PROFILE_FILE}: unknown link {link!r}")
        return validate(AgentConfig, values, str(folder / PROFILE_FILE))
    if (folder / LINK_FILE).exists():
        raise InputError(f"{folder}: {LINK_FILE} is there but {PROFILE_FILE} is missing")
    return AgentConfig(tools=("python",)) if _is_upstream(folder) else None


def load_description(folder: Path) -> tuple[Any, Any]:
    """Load a model's config and tokenizer, without its weights."""
    with backbone_folder(folder) as visible, _reported(folder):
        tokenizer = AutoTokenizer.from_pretrained(visible, trust_remote_code=False)
        tokenizer.chat_template = without_system_prompt(tokenizer.chat_template)
        config = AutoConfig.from_pretrained(visible, trust_remote_code=False)
    check_supported(config)
    return config, tokenizer


def load_renderer(folder: Path) -> tuple[Renderer, int]:
    """Return the renderer and the context length that `load_model(folder, new_link=True)` will have."""
    config, tokenizer = load_description(folder)
    add_anchor_tokens(tokenizer)
    return Renderer(tokenizer, stored_stops(folder, config)), context_length(config)


def stored_stops(folder: Path, config: Any) -> list[int]:
    has_own = (folder / "generation_config.json").exists()
    return configured_stops(config, GenerationConfig.from_pretrained(folder) if has_own else None)


def load_model(
    name: str | Path, device: torch.device | str | None = None, dtype: Any = None, new_link: bool = False
) -> HybridModel:
    """Load a checkpoint or a plain model. With `new_link`, a plain model gets anchors and an untrained link."""
    folder = locate(name)
    device = pick_device(device)
    agent_config = read_agent_config(folder)
    config, tokenizer = load_description(folder)
    with backbone_folder(folder) as visible, _reported(folder):
        backbone, report = load_backbone(visible, config, dtype or pick_dtype(device))
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{folder}: the weights lack {len(missing)} tensors of the model, such as {missing[0]}")
    if agent_config and (spare := sorted(report["unexpected_keys"])):
        raise InputError(
            f"{folder}: the model of config.json has no place for {len(spare)} tensors, such as {spare[0]}"
        )
    if not agent_config:
        add_missing_rows(backbone, tokenizer)
    table = backbone.get_input_embeddings()
    if len(tokenizer) > len(table.weight):
        raise InputError(f"{folder}: the tokenizer has {len(tokenizer)} tokens but the model {len(table.weight)}")
    link: Link | None = None
    if agent_config:
        link = load_link(folder, tokenizer, table.weight.size(1), agent_config)
        if rows := SpanRows.read(folder / LINK_FILE):
            rows.restore(backbone.get_output_embeddings().weight)
    elif new_link:
        add_anchors(backbone, tokenizer)
        sample = backbone.get_input_embeddings()(torch.arange(0, len(tokenizer), max(1, len(tokenizer) // 4096)))
        scale = sample.detach().float().square().mean().sqrt().item()
        link, agent_config = HybridLink(sample.size(1), scale), AgentConfig()
    return HybridModel(backbone.to(device), tokenizer, link and link.to(device, backbone.dtype), agent_config)


def save_model(model: HybridModel, weights: dict[str, Tensor], folder: Path, shard_size: str = "5GB") -> None:
    """Fill `folder` from `weights`, which `merged_weights` gave. The caller makes the write atomic."""
    assert model.agent_config is not None
    link = {name.removeprefix(LINK_PREFIX): value for name, value in weights.items() if name.startswith(LINK_PREFIX)}
    rest = {name: value for name, value in weights.items() if not name.startswith(LINK_PREFIX)}
    stored = checkpoint_layout(model.config)(rest)  # Single experts are views, which a file cannot hold.
    rest = {
        name: value.clone() if value.untyped_storage().nbytes() > value.nbytes else value
        for name, value in stored.items()
    }
    config = copy.deepcopy(model.config)
    config.dtype = next(iter(rest.values())).dtype
    config.tie_word_embeddings = model.tied
    config.use_cache = True  # transformers' trainer turns this off.
    config.architectures = [type(model.backbone).__name__]
    config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    model.renderer.tokenizer.save_pretrained(folder)
    with writing_tensors(folder):
        save_torch_state_dict(rest, folder, max_shard_size=shard_size, metadata={"format": "pt"})
        save_file(link, folder / LINK_FILE)
    if not (folder / _INDEX).exists():  # Without an index, vLLM takes every safetensors file for the backbone's.
        size = sum(value.nbytes for value in rest.values())
        write_json(
            folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(rest, "model.safetensors")}
        )
    write_agent_config(model.agent_config, folder)


def write_agent_config(agent_config: AgentConfig, folder: Path) -> None:
    unused = {name for name in _SINCE if getattr(agent_config, name) == getattr(AgentConfig(), name)}
    header = {
        "format_version": max((version for name, version in _SINCE.items() if name not in unused), default=1),
        "link": LOOKAHEAD_LINK_TYPE if agent_config.lookahead else LINK_TYPE,
    }
    write_json(folder / PROFILE_FILE, header | agent_config.model_dump(mode="json", exclude=unused))


@contextmanager
def backbone_folder(folder: Path) -> Iterator[Path]:
    """Show `folder` without an upstream checkpoint's adapter config, which transformers takes for PEFT's."""
    if not _is_upstream(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for file in folder.iterdir():
            if file.name != _UPSTREAM_CONFIG:
                Path(view, file.name).symlink_to(file.resolve())
        yield Path(view)


def _is_upstream(folder: Path) -> bool:
    config = folder / _UPSTREAM_CONFIG
    return (folder / _UPSTREAM_LINK).exists() or (config.exists() and "adapter_type" in read_json(config))


def load_link(folder: Path, tokenizer: Any, width: int, agent_config: AgentConfig) -> Link:
    if absent := [anchor for anchor in ANCHORS if anchor not in tokenizer.get_added_vocab()]:
        raise InputError(f"{folder}: the tokenizer lacks {absent[0]}; it is not this checkpoint's")
    ours = (folder / PROFILE_FILE).exists()
    path = folder / (LINK_FILE if ours else _UPSTREAM_LINK)
    link = agent_config.new_link(width)
    with _reported(path):
        weights = load_file(path) if ours else torch.load(path, "cpu", weights_only=True)
        link.load_state_dict({name: weights[name] for name in weights if not name.startswith(SPAN_ROWS)})
    if not ours:
        log.warning(_UPSTREAM_NOTE, folder)
    return link


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise InputError(f"{path}: holds more than tensors, or is damaged; it was not loaded") from None
    except (OSError, ValueError, RuntimeError, EOFError, SafetensorError) as error:
        raise InputError(f"{path}: cannot be loaded: {' '.join(str(error).split())[:300]}") from None
