"""These functions build an engine and its tools from a model and the generation options."""

from collections.abc import Iterable
from pathlib import Path

from hybridlink.config.generation import EngineSettings
from hybridlink.data.toolbox import build_tools
from hybridlink.errors import InputError
from hybridlink.model.agent_config import AgentConfig
from hybridlink.model.checkpoint import locate
from hybridlink.model.hybrid import HybridModel
from hybridlink.model.schemas import check_schemas, tool_schemas
from hybridlink.utils.console import log
from rollout.backends.hf import HfBackend
from rollout.backends.load import fit_backend, load_backend
from rollout.engine.async_engine import AsyncEngine
from rollout.engine.backend import Backend
from rollout.engine.engine import Engine
from rollout.engine.sequence import Mode
from rollout.envs.base import ToolEnvironment
from rollout.options import BackendOptions, Generation
from tools.base import Tool
from tools.environments.environments import Environments


def make_engine(
    model: HybridModel, settings: EngineSettings | None = None, backend: Backend | None = None
) -> AsyncEngine:
    """Build an engine for a loaded model. The hf back end takes the steps that `backend` does not."""
    settings = settings or EngineSettings()
    modes = tuple(mode for mode in (Mode.TEXT, Mode.LATENT) if not (backend and mode in backend.modes))
    return AsyncEngine(Engine(model, settings, HfBackend(model, settings, modes) if modes else None, backend))


def open_engine(name: str | Path, options: Generation) -> AsyncEngine:
    """Load a checkpoint folder or a Hub id on the back end that the options choose."""
    chosen = fit_backend(options, [name]) if isinstance(options, BackendOptions) else BackendOptions(backend="hf")
    if chosen.backend == "vllm_native" and options.device:
        raise InputError("--device: vllm_native takes the first GPU that CUDA_VISIBLE_DEVICES leaves it")
    model, backend = load_backend(
        locate(name), chosen.backend, chosen.vllm, options.engine, options.max_context, options.device, options.dtype
    )
    return make_engine(model, options.engine, backend)


def agent_tools(options: Generation, agent_config: AgentConfig | None, environments: Environments | None) -> list[Tool]:
    """Build the tools that the options name, or else the checkpoint's, less those that `environments` supply."""
    names = (agent_config.tools if agent_config else ()) if options.tools is None else options.tools
    return build_tools(environments.others(names) if environments else names, options, options.tools is None)


def open_tools(model: HybridModel, options: Generation, environments: Environments | None = None) -> ToolEnvironment:
    tools = agent_tools(options, model.agent_config, environments)
    if tools and not (model.agent_config or options.team or options.system_prompt):
        log.warning("This model was not trained as an agent; describe its tools in --system-prompt.")
    return checked_tools(model, tools, options.engine.tool_threads, environments)


def checked_tools(
    model: HybridModel, tools: Iterable[Tool], threads: int | None = None, environments: Environments | None = None
) -> ToolEnvironment:
    """Wrap tools as an environment. Refuse any, those of `environments` too, that do not fit their trained schema."""
    env = ToolEnvironment(tools, threads)
    if model.agent_config:
        hosted = [tool for own in environments.descriptions.values() for tool in own.tools] if environments else []
        check_schemas([*tool_schemas(env.tools.values()), *hosted], model.agent_config.tool_schemas)
    return env
