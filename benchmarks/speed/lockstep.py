"""This baseline makes an RL step's rollouts as the original implementation does. Do not tune this file.

One question's samples form a batch on transformers' stock attention and cache. Every row takes one slot in every pass,
whether it writes, thinks, reads a token of its result or idles. Tools start when all rows have paused, and run at
once. The original's per-row sampling and its second vocabulary product are left out, which favours the baseline.
"""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from benchmarks.speed.jobs import Group, SlowTool
from benchmarks.speed.measuring import Work
from hybridlink.model.links.paper import HybridLink
from hybridlink.model.renderer import Renderer

_LATENT = -1


@torch.inference_mode()
def rollouts(backbone: Any, link: HybridLink, renderer: Renderer, groups: list[Group], tool: SlowTool) -> Work:
    passes, waited, device = 0, 0.0, backbone.device
    for group in groups:
        rows = len(group.samples)
        mask = torch.ones(rows, len(group.prompt), dtype=torch.long, device=device)
        output = backbone.base_model(input_ids=torch.tensor([group.prompt] * rows, device=device), use_cache=True)
        hidden, cache = output.last_hidden_state[:, -1], output.past_key_values
        results: list[list[int]] = [[] for _ in range(rows)]
        for number, rounds in enumerate(zip(*group.samples, strict=True)):
            if number:
                start = time.perf_counter()
                with ThreadPoolExecutor(rows) as pool:
                    texts = [result.text for result in pool.map(tool, [""] * rows)]
                waited += time.perf_counter() - start
                results = [renderer.observation(text, tool.name).ids for text in texts]
            own = [[*part.before, *[_LATENT] * part.steps, renderer.end_latent, *part.after] for part in rounds]
            passes += sum(map(len, own))
            queues = [deque(result + ids) for result, ids in zip(results, own, strict=True)]
            while any(queues):
                if any(0 < len(queue) <= len(ids) for queue, ids in zip(queues, own, strict=True)):
                    logits = backbone.get_output_embeddings()(hidden).float()
                    torch.multinomial(logits.softmax(-1), 1).tolist()  # The script's token is fed in its place.
                live = torch.tensor([bool(queue) for queue in queues], device=device)
                ids = torch.tensor([queue.popleft() if queue else 0 for queue in queues], device=device)
                embeddings = backbone.get_input_embeddings()(ids.clamp(min=0))
                if (thinking := ids == _LATENT).any():
                    embeddings[thinking] = link(hidden[thinking])
                positions = mask.sum(1, keepdim=True)
                mask = torch.cat([mask, live[:, None]], dim=1)
                output = backbone.base_model(
                    inputs_embeds=embeddings[:, None],
                    attention_mask=mask,
                    position_ids=positions,
                    past_key_values=cache,
                )
                hidden = torch.where(live[:, None], output.last_hidden_state[:, -1], hidden)
    return Work(passes, waited=waited)
