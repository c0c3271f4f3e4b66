from vllm.platforms.cpu import CpuPlatform


class AsynchronousCpu(CpuPlatform):
    """Leaves asynchronous scheduling as it is on a GPU."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        wanted = vllm_config.scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = wanted
