"""The decode step (backbone, LM head, sampling and link) runs in static buffers, as one CUDA graph per batch size."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridlink.model.backbone import run_packed
from hybridlink.model.devices import close, passes_check, tolerance
from hybridlink.model.hybrid import HybridModel
from hybridlink.utils.console import log
from rollout.engine.batch import ID, LAST, LENGTH, PADDING, POSITION, SLOT, START
from rollout.engine.compiled_backbone import compile_for_any_batch, compiled_copy, compiled_link
from rollout.engine.kv_store import KVStore, locate
from rollout.engine.paged_attention import DecodeAttention, PageIndex
from rollout.engine.sampler import Decisions, Sampler
from rollout.engine.states import IDLE_CONTROLS

_COMPILE_AFTER = 2000  # Short jobs end before this many steps, and would not earn back the time of compiling.

Outputs = tuple[Tensor, Decisions | None]  # These are each position's hidden state, and the sampler's decisions.


class StepInputs(NamedTuple):
    """A forward pass has these inputs on the device."""

    table: Tensor  # [6, positions]: see `Batch.inputs`
    latents: Tensor  # [positions, hidden]: a row counts where the id is -1
    pages: Tensor  # [pages]: the page tables, laid end to end
    controls: Tensor  # [rows, controls]
    history: Tensor | None  # [rows, window], if any row takes a merged step


def bucket(positions: int) -> int:
    """Return the batch size of the graph for so many positions. It is never 1, which `torch.compile` specialises."""
    step = 64 if positions > 128 else 16
    return max(2, 1 << (positions - 1).bit_length()) if positions <= 16 else -(-positions // step) * step


def embed(model: HybridModel, ids: Tensor, latents: Tensor) -> Tensor:
    """Return the input embeddings. `latents` has a row for every id, which counts where the id is -1."""
    return torch.where(ids[:, None] < 0, latents, model.embedder(ids.clamp(min=0)))


class DecodeStep:
    """A graph holds one call of this step, which has static shapes and reads nothing on the host."""

    def __init__(self, model: HybridModel, sampler: Sampler, store: KVStore, compiled: bool) -> None:
        self._model, self._store, self.compiled = model, store, compiled
        self._backbone = compiled_copy(model.backbone) if compiled else model.backbone
        self._score = compile_for_any_batch(sampler.score, fullgraph=True) if compiled else sampler.score
        self._think: Callable[..., Decisions] = sampler.think
        if compiled and model.lookahead:
            self._think = functools.partial(sampler.think, link=compiled_link(model.lookahead))
        elif compiled:  # This is compiled apart from `score`, so that another kind of sampling does not repeat it.
            self._think = compile_for_any_batch(sampler.think, fullgraph=True)

    def __call__(self, inputs: StepInputs, candidates: int | None) -> Outputs:
        """`candidates` is that of `sampling.distribution`. With None, the step ends at the hidden states."""
        table = inputs.table
        # The compiler would guard a view's offset, so these rows are copied.
        index = PageIndex(inputs.pages, table[START].clone(), table[LENGTH].clone())
        attention = DecodeAttention(self._store, locate(table[SLOT]), index)
        hidden = run_packed(self._backbone, embed(self._model, table[ID], inputs.latents), table[POSITION], attention)
        if candidates is None:
            return hidden, None
        sampled, controls, history = hidden[table[LAST]], inputs.controls, inputs.history
        scores = self._score(sampled, controls, candidates)
        return hidden, self._think(sampled, scores, controls, history).after(history)


class _Graph:
    """This runs a function of static buffers, and captures it as a CUDA graph if there is a pool for it."""

    def __init__(self, run: Callable[[], Any], buffers: tuple[Tensor | None, ...], pool: Any) -> None:
        self._buffers, self._replay = buffers, _recorded(run, *pool) if pool else run

    def __call__(self, *inputs: Tensor | None) -> Any:
        """Copy each input to the start of its buffer, and replay. The other rows keep harmless earlier values."""
        for buffer, tensor in zip(self._buffers, inputs, strict=True):
            if buffer is not None and tensor is not None:
                buffer[: len(tensor)].copy_(tensor)
        return self._replay()


class DecodeGraphs:
    """Each graph is captured when it is first needed, and its first replay is checked against an eager pass.

    The first graphs are not compiled, so generation starts at once. If a check fails with `torch.compile`, graphs are
    captured without it again. If one fails then too, `works` becomes False.
    """

    def __init__(self, model: HybridModel, sampler: Sampler, store: KVStore, most_pages: int, compiles: bool) -> None:
        self._model, self._sampler, self._store, self._most_pages = model, sampler, store, most_pages
        self.works, self.compiled, self._will_compile, self._steps = True, False, compiles, 0
        self.clear()

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        """Drop the graphs, which hold the addresses of the weights and the KV cache, and memory of their own."""
        self._graphs: dict[tuple[int, int | None, bool], _Graph] = {}
        self._pages: Tensor | None = None
        self.step: DecodeStep | None = None

    def compile(self) -> None:
        """Use compiled graphs from the next step on, if the settings allow them. A benchmark calls this first."""
        if self._will_compile:
            log.info("Compiling the decode step, once; `engine.compile: false` leaves that out.")
            self._will_compile, self.compiled = False, True
            self._restart()

    def run(self, inputs: StepInputs, candidates: int | None, eager: Callable[[], Tensor]) -> Outputs | None:
        """Replay the graph for `inputs`, or return None if no graph works. `eager` runs the same pass without one."""
        self._steps += 1
        if self._steps > _COMPILE_AFTER:
            self.compile()
        key = len(inputs.latents), candidates, candidates is not None and inputs.history is not None
        if key in self._graphs:
            return self._graphs[key](*inputs)
        expected = eager()  # This also allocates the KV cache, and checks the attention kernel.
        while self.works:
            outputs: list[Outputs] = []

            def agrees(outputs: list[Outputs] = outputs) -> bool:
                self._graphs[key] = self._capture(inputs, candidates)
                self._store.erase(inputs.table[SLOT])  # The graph has to write these slots itself.
                outputs.append(self._graphs[key](*inputs))
                return self._agrees(outputs[0], expected, inputs)

            compiled = self.compiled
            what = "The compiled decode step" if compiled else "The decode step's CUDA graph"
            if passes_check(
                what, "graphs are captured without torch.compile" if compiled else "it runs eagerly", agrees
            ):
                return outputs[0]
            self.works, self.compiled = compiled, False
            self._restart()
        return None

    def _restart(self) -> None:
        if self._model.device.type == "cuda":  # The last pass may still be running in a graph.
            torch.cuda.synchronize(self._model.device)
        self.clear()

    def _agrees(self, outputs: Outputs, expected: Tensor, inputs: StepInputs) -> bool:
        hidden, decisions = outputs
        if not close(hidden[: len(expected)], expected):
            return False
        sampled, limit = hidden[inputs.table[LAST, : len(inputs.controls)]], tolerance(hidden.dtype)
        return decisions is None or self._sampler.agrees(decisions, sampled, inputs.controls, inputs.history, limit)

    def _capture(self, like: StepInputs, candidates: int | None) -> _Graph:
        step = self.step = self.step or DecodeStep(self._model, self._sampler, self._store, self.compiled)
        size, device = len(like.latents), like.latents.device
        if self._pages is None:
            self._pages, self._pool = like.pages.new_zeros(self._most_pages), _new_pool(device)
        buffers = StepInputs(
            like.table.new_tensor(PADDING)[:, None].repeat(1, size),
            torch.zeros_like(like.latents),
            self._pages,
            like.controls.new_tensor(IDLE_CONTROLS).repeat(size, 1),
            None if like.history is None else like.history.new_full((size, like.history.size(1)), -1),
        )
        return _Graph(lambda: step(buffers, candidates), buffers, self._pool)


class DraftGraphs:
    """The lookahead link drafts in one CUDA graph per batch size. A wrong draft costs only time, so none is checked."""

    def __init__(self, model: HybridModel) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[int, _Graph] = {}
        self._pool: Any = None  # This is not the decode step's pool, whose outputs must outlast a draft.

    def run(self, hidden: Tensor, history: Tensor) -> Tensor:
        """Return the longest drafts as [bucket, 2, steps]: the tokens, and their probabilities."""
        if (size := bucket(len(hidden))) not in self._graphs:
            buffers = hidden.new_zeros(size, hidden.size(1)), history.new_zeros(size, history.size(1))
            self._pool = self._pool or _new_pool(hidden.device)
            self._graphs[size] = _Graph(lambda: self._draft(*buffers), buffers, self._pool)
        return self._graphs[size](hidden, history)

    def _draft(self, hidden: Tensor, history: Tensor) -> Tensor:
        link = self._model.lookahead
        assert link is not None
        tokens, probabilities = link.draft(self._model.embedder, hidden, history, link.max_chunk - 1)
        return torch.stack([tokens.float(), probabilities], dim=1)


def _new_pool(device: torch.device) -> tuple[Any, torch.cuda.Stream] | None:
    return (torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)) if device.type == "cuda" else None


def _recorded(run: Callable[[], Any], pool: Any, stream: torch.cuda.Stream) -> Callable[[], Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(stream.device):
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                run()  # Kernels are compiled and tuned at their first call.
                with _no_host_sync():  # A model that needs a sync fails here, and not in the middle of a capture.
                    run()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            outputs = run()

    def replay() -> Any:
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
