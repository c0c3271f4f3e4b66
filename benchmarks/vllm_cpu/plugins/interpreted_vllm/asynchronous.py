"""vLLM's CPU platform gets the asynchronous scheduling that a GPU has."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform


class AsynchronousCpu(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        wanted = vllm_config.scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = wanted
