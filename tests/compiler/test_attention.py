"""Attention in generated tiles, inside one library, beside torch's own kernel."""

import math
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

import orchestrator
from orchestrator.cache import targets
from orchestrator.cache.store import read_entry
from orchestrator.compiler.passes import attention
from orchestrator.compiler.passes.setting import Setting

pytestmark = pytest.mark.skipif("x86-64-v4" not in targets.this_host().levels, reason="the tiles need AVX-512")
HEADS, DEPTH = 4, 32


def attend_in_each_way(query, key, value, bias):
    """`query` is (batch, queries, heads, depth) and `bias` (batch, heads, queries, keys)."""
    batch, length = query.shape[:2]
    fused = query.flatten(2).repeat(1, 1, 3).split(HEADS * DEPTH, 2)  # GPT-2 cuts all three from one projection.
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return (
        attend(query, key, value),
        attend(query.contiguous(), key, value, bias, scale=0.3),
        attend(query, key[:, :2], value[:, :2], bias[:, :1, :1] > -1, enable_gqa=True),
        attend(query, key, value, bias[0, 0]),
        attend(*(each.view(batch, length, HEADS, DEPTH).transpose(1, 2) / 30 for each in fused)),
    )


def operands(batch, queries, keys):
    shapes = [(batch, length, HEADS, DEPTH) for length in (queries, keys, keys)] + [(batch, HEADS, queries, keys)]
    return [*map(torch.randn, shapes)]


def test_one_library_attends_at_every_size_and_value(inference):
    torch.manual_seed(0)
    by_keys = {0: "batch", 1: "keys"}
    axes = {"query": {0: "batch", 1: "queries"}, "key": by_keys, "value": by_keys}
    fast = orchestrator.compile(attend_in_each_way, dynamic=axes | {"bias": {0: "batch", 2: "queries", 3: "keys"}})

    def agrees(*tensors, tolerance=1e-5):
        is_long = tensors[0].shape[1] > 1  # An axis of size 1 may have any stride.
        found, expected = fast(*tensors), attend_in_each_way(*tensors)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=1e-4, equal_nan=True, check_stride=is_long)
        return found

    for sizes in [(2, 40, 50), (1, 1, 1), (3, 2, 2), (1, 8, 16), (2, 9, 17), (2, 32, 32), (3, 33, 31), (2, 100, 700)]:
        agrees(*operands(*sizes))

    query, key, value, bias = operands(2, 40, 50)
    bias[0, 0, 3], bias[1, 1, :, 20:], bias[1, 2, 5] = -math.inf, -math.inf, torch.finfo().min
    bias[1, 0, 0] = -2
    found = agrees(query * 30, key, value, bias, tolerance=1e-4)  # Scores near 100 round more.
    assert not found[1][0, 0, 3].any() and not found[2][1].any()

    query, key, value, bias = operands(2, 40, 50)
    query[0, 39, 0, 0], key[0, 49, 1, 3], value[1, 0, 2, 31], bias[1, 3, 7, 7] = math.nan, math.nan, math.nan, math.inf
    assert 0 < agrees(query, key, value, bias)[1].isnan().float().mean() < 0.5

    query, key, value, bias = operands(2, 40, 50)
    query[0, 7, 0, 0] = -math.inf  # With positive keys, all its scores are -inf.
    assert not agrees(query, key.abs(), value, bias)[1][0, 0, 7].any()

    (outcome,) = fast.outcomes
    assert read_entry(Path(outcome.path).parent).details["caution"] == "none"
    assert b"flash_attention" not in Path(outcome.path).read_bytes()


def test_torch_keeps_what_the_tiles_do_not_gain_on():
    setting = Setting(has_16_bit_products=True, has_gradients=False, is_decoding=False, lanes=16)
    x = torch.empty(1, HEADS, 64, DEPTH, device="meta")
    assert attention.attention(setting, x, x, x)
    assert not attention.attention(setting, x, x, x, is_causal=True)
    assert not attention.attention(setting, x[:, :, :1], x, x)
    assert not attention.attention(setting, *[x[..., :24]] * 3)
    assert not attention.attention(setting, *[x.bfloat16()] * 3)
    assert not attention.attention(setting._replace(lanes=8), x, x, x)
    assert not attention.attention(setting._replace(reads_attention_sums=True), x, x, x)
