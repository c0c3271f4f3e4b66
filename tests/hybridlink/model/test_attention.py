"""These tests check the attention that a GPU is asked for. Meta tensors take its branches without running them."""

import itertools

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from hybridlink.model import attention, flash
from hybridlink.model.attention import Kernel, Packed

CPU = torch.device("cpu")


def written_out(query, key, value, scale, window=None, softcap=None):
    """Tensors are [heads, positions, width], and the queries are the last positions."""
    key, value = (part.repeat_interleave(len(query) // len(key), 0) for part in (key, value))
    scores = query @ key.transpose(1, 2) * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    distance = torch.arange(key.size(1))[-query.size(1) :, None] - torch.arange(key.size(1))
    return scores.masked_fill((distance < 0) | (distance >= (window or 1 << 30)), -torch.inf).softmax(-1) @ value


def documented_varlen_attn(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=False):
    """torch has no CPU kernel for varlen_attn. A window of (left, 0) sees `left` positions before the query's own."""
    assert (max_q, max_k, window_size[1]) == (cu_q.diff().max(), cu_k.diff().max(), 0)
    assert enable_gqa or query.size(1) == key.size(1)
    parts = query.split(cu_q.diff().tolist()), key.split(cu_k.diff().tolist()), value.split(cu_k.diff().tolist())
    outputs = [
        written_out(*(part.float().transpose(0, 1) for part in sequence), scale, window_size[0] + 1)
        for sequence in zip(*parts, strict=True)
    ]
    return torch.cat(outputs, dim=1).transpose(0, 1).to(query.dtype)


@pytest.mark.parametrize(("new", "window", "softcap"), [*itertools.product([1, 20, 45], [None, 9], [None, 2.0])])
def test_attention_in_blocks_equals_attention_written_out(monkeypatch, new, window, softcap):
    monkeypatch.setattr(attention, "_MASKED_QUERIES", 8)
    torch.manual_seed(0)
    query, key, value = torch.randn(4, new, 8), torch.randn(2, 45, 8), torch.randn(2, 45, 8)
    ours = Kernel(0.3, window, softcap, 0).causal(query[None], key[None], value[None])[0]
    torch.testing.assert_close(ours, written_out(query, key, value, 0.3, window, softcap))


@pytest.mark.parametrize(("new", "window", "most_keys"), [(1024, None, 16_384), (16_384, 1024, 1535)])
def test_sdpa_on_a_gpu_never_gets_a_mask_with_gqa_nor_a_mask_of_the_whole_square(new, window, most_keys):
    calls = []

    class Calls(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is not F.scaled_dot_product_attention:
                return function(*args, **kwargs or {})
            calls.append((kwargs["enable_gqa"], *args[3].shape))
            return args[0]

    query, key = torch.empty(1, 32, new, 128, device="meta"), torch.empty(1, 8, 16_384, 128, device="meta")
    with Calls():
        Kernel(0.1, window, None, 0).causal(query, key, key)
    assert [*map(max, zip(*calls, strict=True))] == [False, 512, most_keys]


@pytest.mark.parametrize("takes_gqa", [True, False], ids=["torch-2.13", "torch-2.11"])
@pytest.mark.parametrize(("contexts", "window"), [(None, None), (None, 4), ([9, 3, 30], 6)])
def test_packed_sequences_take_one_call_of_flash_attention(monkeypatch, takes_gqa, contexts, window):
    torch.manual_seed(0)
    lengths, kernel, calls = [7, 1, 12], Kernel(0.3, window, None, 0), []
    shapes = [(1, 4, sum(lengths), 8), *[(1, 2, sum(contexts or lengths), 8)] * 2]
    inputs = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    expected = Packed(lengths, CPU, contexts).attend(0, kernel, *inputs)
    monkeypatch.setattr(attention, "flash_works", lambda _: True)
    monkeypatch.setattr(flash, "_TAKES_GQA", takes_gqa and flash._TAKES_GQA)
    meta = Packed(lengths, torch.device("meta"), contexts).attend(0, kernel, *(part.to("meta") for part in inputs))
    assert meta.shape == expected.shape  # torch's own function takes these arguments.
    monkeypatch.setattr(flash, "varlen_attn", lambda *a, **k: calls.append(a) or documented_varlen_attn(*a, **k))
    torch.testing.assert_close(Packed(lengths, CPU, contexts).attend(0, kernel, *inputs), expected, atol=0.03, rtol=0)
    assert len(calls) == 1


def test_flash_attention_is_used_only_if_it_passes_its_check(monkeypatch, logged):
    assert not flash.check_flash.__wrapped__(CPU) and "SDPA runs on each sequence" in logged.text
    monkeypatch.setattr(flash, "varlen_attn", documented_varlen_attn)
    with torch.inference_mode():
        assert flash.check_flash.__wrapped__(CPU)
    monkeypatch.setattr(
        flash, "varlen_attn", lambda *a, **k: documented_varlen_attn(*a, **k | {"window_size": (-1, 0)})
    )
    assert not flash.check_flash.__wrapped__(CPU)


@pytest.mark.parametrize("amx", [False, True])
def test_a_cpu_without_amx_attends_in_fp32_under_autocast(monkeypatch, amx):
    monkeypatch.setattr("hybridlink.model.attention._has_amx", lambda: amx)
    query, key, value = torch.randn(3, 1, 2, 9, 8, generator=torch.manual_seed(0))
    kernel, value = Kernel(0.5, None, None, 0.0), value.bfloat16()
    exact = kernel.causal(query, key, value.float()).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        ours = kernel.causal(query, key, value)
    torch.testing.assert_close(ours, exact, atol=0.03, rtol=0)
    assert torch.equal(ours, exact) != amx
