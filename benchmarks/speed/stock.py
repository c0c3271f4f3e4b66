"""These baselines generate plain text on transformers, greedy and with no stop token."""

from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.speed.jobs import TextJob
from benchmarks.speed.measuring import Work, now


def generate(backbone: Any, jobs: list[TextJob]) -> Work:
    """One batch, padded on the left, runs until its longest row is done."""
    width = max(len(job.prompt) for job in jobs)
    ids = torch.tensor([[-1] * (width - len(job.prompt)) + job.prompt for job in jobs], device=backbone.device)
    settings = {"max_new_tokens": max(job.new_tokens for job in jobs), "eos_token_id": None, "do_sample": False}
    with torch.inference_mode():
        rows = backbone.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **settings)
    return _work([row[width : width + job.new_tokens] for row, job in zip(rows.tolist(), jobs, strict=True)])


def continuous_batching(backbone: Any, jobs: list[TextJob]) -> Work:
    config = GenerationConfig(max_new_tokens=max(job.new_tokens for job in jobs), eos_token_id=-1, pad_token_id=0)
    batching = ContinuousBatchingConfig(page_size=32, num_blocks=8 * len(jobs), max_batch_tokens=256)
    with backbone.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:
        start = now()
        ids = [manager.add_request(job.prompt, max_new_tokens=job.new_tokens) for job in jobs]
        results = {result.request_id: result for result in (manager.get_result(timeout=3600) for _ in jobs)}
        seconds = now() - start
    return _work([results[name].generated_tokens for name in ids], seconds)


def _work(tokens: list[list[int]], seconds: float | None = None) -> Work:
    return Work(sum(map(len, tokens)), seconds=seconds, tokens=tokens)
