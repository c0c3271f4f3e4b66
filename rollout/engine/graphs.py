"""The decode step in static buffers: backbone, head, sampling, link and exit test as one CUDA graph per batch size."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hybridlink.model.devices import close, passes_check, tolerance
from hybridlink.model.hybrid import HybridModel
from hybridlink.utils.console import log
from rollout.engine.batch import ID, LAST, LENGTH, PADDING, POSITION, SLOT, START, Batch
from rollout.engine.kv_store import KVStore, locate
from rollout.engine.paged_attention import DecodeAttention, PageIndex
from rollout.engine.sampler import Sampler

Outputs = tuple[Tensor, Tensor | None]  # each position's hidden state, and the sampler's table


def bucket(positions: int) -> int:
    """The batch size of the graph that takes so many. Never 1, for which `torch.compile` would compile anew."""
    step = 64 if positions > 128 else 16
    return max(2, 1 << (positions - 1).bit_length()) if positions <= 16 else -(-positions // step) * step


def embed(model: HybridModel, ids: Tensor, latents: Tensor) -> Tensor:
    """`latents` has a row for every id, which counts where the id is -1."""
    return torch.where(ids[:, None] < 0, latents, model.embedder(ids.clamp(min=0)))


def _backbone(model: HybridModel, store: KVStore, inputs: Tensor, latents: Tensor, pages: Tensor) -> Tensor:
    plan = DecodeAttention(store, locate(inputs[SLOT]), PageIndex(pages, inputs[START], inputs[LENGTH]))
    return model.run(embed(model, inputs[ID], latents), inputs[POSITION], plan)


class DecodeStep:
    """What a graph holds. It has static shapes, and reads nothing on the host."""

    def __init__(self, model: HybridModel, sampler: Sampler, store: KVStore, compiled: bool) -> None:
        self._model, self._store, self.compiled = model, store, compiled
        # Two functions, so that the backbone is compiled once for every kind of sampling and every batch size.
        self._backbone: Callable[..., Tensor] = torch.compile(_backbone, fullgraph=True) if compiled else _backbone
        self._decide = torch.compile(sampler.decide, fullgraph=True) if compiled else sampler.decide

    def __call__(
        self, inputs: Tensor, latents: Tensor, pages: Tensor, controls: Tensor, filtered: bool | None
    ) -> Outputs:
        """`filtered` says whether a sequence has top_k or top_p. With None, the step ends at the hidden states."""
        hidden = self._backbone(self._model, self._store, self._batched(inputs, 1), self._batched(latents), pages)
        if filtered is None:
            return hidden, None
        return hidden, self._decide(self._batched(hidden[inputs[LAST]]), self._batched(controls), filtered)

    def _batched(self, tensor: Tensor, axis: int = 0) -> Tensor:
        if self.compiled:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        return tensor


@dataclass(frozen=True)
class _Graph:
    inputs: Tensor
    latents: Tensor
    controls: Tensor
    replay: Callable[[], Outputs]


class DecodeGraphs:
    """Each graph is captured when it is first needed, and its first replay is checked against an eager pass.

    If that fails with `torch.compile`, graphs are captured without; if it fails then too, `step` becomes None.
    """

    def __init__(self, model: HybridModel, sampler: Sampler, store: KVStore, most_pages: int, compiled: bool) -> None:
        self._model, self._sampler, self._store, self._most_pages = model, sampler, store, most_pages
        self.step: DecodeStep | None = DecodeStep(model, sampler, store, compiled)
        self._graphs: dict[tuple[int, bool | None], _Graph] = {}
        self._padding = torch.tensor(PADDING)[:, None], torch.tensor(sampler.idle_controls(), dtype=torch.float64)
        self._pages: Tensor | None = None
        self._announced = False

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        """A graph holds the addresses of the weights and of the KV cache, and memory of its own."""
        self._graphs, self._pages = {}, None

    def run(
        self, batch: Batch, latents: Tensor, controls: Tensor, filtered: bool | None, eager: Callable[[], Tensor]
    ) -> Outputs | None:
        """Valid until the next call. None if no graph works. `eager` runs the same pass without one."""
        key = bucket(batch.inputs.size(1)), filtered
        if key in self._graphs:
            return self._replay(self._graphs[key], batch, latents, controls)
        expected = eager()  # which also allocates the KV cache and checks the attention kernel
        while self.step:
            outputs: list[Outputs] = []

            def agrees(outputs: list[Outputs] = outputs) -> bool:
                self._graphs[key] = self._capture(*key, latents)
                self._store.erase(batch.inputs[SLOT].to(latents.device))  # the graph has to write them itself
                outputs.append(self._replay(self._graphs[key], batch, latents, controls))
                return self._agrees(outputs[0], expected, batch, controls)

            compiled = self.step.compiled
            what = "The compiled decode step" if compiled else "The decode step's CUDA graph"
            if passes_check(
                what, "graphs are captured without torch.compile" if compiled else "it runs eagerly", agrees
            ):
                return outputs[0]
            self.clear()
            self.step = DecodeStep(self._model, self._sampler, self._store, compiled=False) if compiled else None
        return None

    def _agrees(self, outputs: Outputs, expected: Tensor, batch: Batch, controls: Tensor) -> bool:
        (hidden, table), count = outputs, len(controls)
        if not close(hidden[: len(expected)], expected):
            return False
        sampled, limit = hidden[batch.inputs[LAST, :count]], tolerance(hidden.dtype)
        return table is None or self._sampler.agrees(table[:count], sampled, controls.to(hidden.device), limit)

    def _replay(self, graph: _Graph, batch: Batch, latents: Tensor, controls: Tensor) -> Outputs:
        assert self._pages is not None
        padding = self._padding[0].expand(-1, len(graph.latents) - len(latents))
        graph.inputs.copy_(torch.cat([batch.inputs, padding], dim=1), non_blocking=True)
        graph.controls[: len(controls)].copy_(controls, non_blocking=True)
        self._pages[: len(batch.pages)].copy_(batch.pages, non_blocking=True)
        if batch.latents:
            graph.latents[: len(latents)] = latents
        return graph.replay()

    def _capture(self, size: int, filtered: bool | None, like: Tensor) -> _Graph:
        step, device = self.step, like.device
        assert step is not None
        if step.compiled and not self._announced:
            log.info("Compiling the decode step; `engine.compile: false` starts sooner and generates more slowly.")
            self._announced = True
        if self._pages is None:
            self._pages = torch.zeros(self._most_pages, dtype=torch.int32, device=device)
            self._pool = (torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)) if like.is_cuda else None
        pages, latents = self._pages, like.new_zeros(size, like.size(1))
        inputs, controls = self._padding[0].repeat(1, size).to(device), self._padding[1].repeat(size, 1).to(device)

        def run() -> Outputs:
            return step(inputs, latents, pages, controls, filtered)

        return _Graph(inputs, latents, controls, _recorded(run, *self._pool) if self._pool else run)


def _recorded(run: Callable[[], Outputs], pool: Any, stream: torch.cuda.Stream) -> Callable[[], Outputs]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(stream.device):
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                run()  # kernels are compiled and tuned at their first call
                with _no_host_sync():  # a model that needs one fails here, where that leaves nothing half captured
                    run()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            outputs = run()

    def replay() -> Outputs:
        graph.replay()
        return outputs

    return replay


@contextlib.contextmanager
def _no_host_sync() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
