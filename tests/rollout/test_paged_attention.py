"""These tests compare each decode kernel with attention written out in full."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from hybridlink.model.attention import Kernel
from rollout.engine import paged_attention
from rollout.engine.kv_store import KVStore, locate
from rollout.engine.paged_attention import PageIndex, kernel_works, paged_decode, reference
from rollout.engine.pages import PAGE_SIZE, pages_for
from tests.support.tiny import ROOT

# A layer has query heads, KV heads, the widths of keys and of values, a window and a softcap.
LAYERS = [(4, 2, 32, 32, 0, 0.0), (3, 1, 24, 40, 21, 0.0), (2, 2, 8, 8, 70, 1.5)]
LENGTHS = [1, 16, 17, 150]


def case(heads, kv_heads, key_width, value_width, window, softcap, dtype=torch.float32):
    """Return `paged_decode`'s arguments and right result, for shuffled pages in a pool that is otherwise NaN."""
    torch.manual_seed(0)
    store, pages, starts, expected = KVStore(20, torch.device("cpu")), torch.randperm(20).int(), [0], []
    nan = [torch.full((20 * PAGE_SIZE, kv_heads, width), torch.nan, dtype=dtype) for width in (key_width, value_width)]
    store.write(0, locate(torch.arange(20 * PAGE_SIZE)), *nan)
    query = torch.randn(len(LENGTHS), heads, key_width).to(dtype)
    for own, length in zip(query.float(), LENGTHS, strict=True):
        key, value = (torch.randn(length, kv_heads, width).to(dtype) for width in (key_width, value_width))
        positions = torch.arange(length)
        store.write(0, (pages[starts[-1] + positions // PAGE_SIZE], positions % PAGE_SIZE), key, value)
        starts.append(starts[-1] + pages_for(length))
        key, value = (part[-window:].float().repeat_interleave(heads // kv_heads, 1) for part in (key, value))
        scores = 0.3 * torch.einsum("hw,phw->hp", own, key)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        expected.append(torch.einsum("hp,phw->hw", scores.softmax(-1), value))
    index = pages, torch.tensor(starts[:-1]), torch.tensor(LENGTHS)
    return (query, *store.layers[0], *index, 0.3, window, softcap), torch.stack(expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_the_cpu_kernel_and_the_gathering_fallback_equal_the_reference(layer, dtype, tolerance):
    arguments, expected = case(*layer, dtype)
    gathered = reference(PageIndex(*arguments[3:6])).attend(
        Kernel(0.3, layer[4] or None, layer[5] or None, 0), *arguments[:3]
    )
    for ours in (paged_decode(*arguments), gathered):
        torch.testing.assert_close(ours.float(), expected, atol=tolerance, rtol=0)


def interpret_the_triton_kernel():
    from rollout.engine import triton_attention

    for layer, programs, dtype in zip(LAYERS, (16, 16, 1), (torch.float16, torch.float32, torch.float32), strict=True):
        triton_attention._PROGRAMS = programs  # These make two splits, four and one.
        (query, keys, values, *rest), expected = case(*layer, dtype)
        ours = triton_attention.paged_decode(query, keys.contiguous(), values.contiguous(), *rest)
        torch.testing.assert_close(ours.float(), expected, atol=1e-5 if dtype == torch.float32 else 5e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no triton")
def test_the_triton_kernel_equals_the_reference():
    """Triton chooses its interpreter when it is imported, so this takes a new process."""
    code = "from tests.rollout.test_paged_attention import interpret_the_triton_kernel as run; run()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=ROOT, check=True)


@pytest.mark.slow
def test_the_triton_kernels_compile_for_an_h100(tmp_path, monkeypatch):
    """The interpreter accepts code that the compiler refuses. The sizes are Qwen3's."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from rollout.engine.triton_attention import _attend_split, _merge_splits

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    attend = [*["*bf16"] * 3, "*i32", "*i64", "*i64", "*fp32", "*fp32", "fp32"]
    for kernel, types, constants in [
        (_attend_split, attend, [8, 4, 128, 128, 16, 128, 128, PAGE_SIZE, 64, 4, 1024, 50.0]),
        (_merge_splits, ["*fp32", "*fp32", "*bf16"], [128, 128, 4]),
    ]:
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        values = dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, values)
        assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


def test_the_start_up_check_tells_a_wrong_kernel_from_a_right_one(monkeypatch, logged):
    layer = Kernel(0.2, 100, None, 0), 4, (2, 16), 16, torch.float32, torch.device("cpu")
    assert kernel_works.__wrapped__(*layer) and not logged.records
    monkeypatch.setattr(paged_attention, "paged_decode", lambda *arguments: paged_decode(*arguments[:7], 0, 0.0))
    assert not kernel_works.__wrapped__(*layer) and "decode gathers the KV cache" in logged.text
