"""From a model's name and the generation options to an engine."""

from pathlib import Path

from hybridlink.errors import InputError
from hybridlink.model.checkpoint import locate
from rollout.backends.load import load_backend
from rollout.envs.loop import AgentLoop
from rollout.options import BackendOptions, Generation


def load_engine(name: str | Path, options: Generation, with_tools: bool = True) -> AgentLoop:
    chosen = options if isinstance(options, BackendOptions) else BackendOptions()
    if chosen.backend == "vllm_native" and options.device:
        raise InputError("--device: vllm_native takes the first GPU that CUDA_VISIBLE_DEVICES leaves it")
    model, backend = load_backend(
        locate(name), chosen.backend, chosen.vllm, options.engine, options.max_context, options.device, options.dtype
    )
    tools = options.build_tools(model.agent_config.tools if model.agent_config else ()) if with_tools else []
    return AgentLoop(model, tools, options.engine, backend)
