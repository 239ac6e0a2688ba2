"""`generate()` gives eager's tokens through a few executables."""

import pytest
import torch
import transformers
from support.models import statuses

import orchestrator
from orchestrator.dispatch import engine

pytestmark = pytest.mark.usefixtures("inference")
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 50,
    "initializer_range": 0.5,
}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


def same_tokens(fast, model, ids, **settings):
    results = []
    for module in (fast, model):
        torch.manual_seed(1)
        results.append(module.generate(ids, attention_mask=(ids != 0).long(), **{"max_new_tokens": 8} | settings))
    assert results[0].tolist() == results[1].tolist()


def test_greedy_sampled_beam_and_left_padded(monkeypatch):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)).eval()
    fast = orchestrator.compile(model)
    same_tokens(fast, model, torch.randint(1, 50, (1, 5)))
    assert statuses(fast) == ["compiled"] * 2
    same_tokens(fast, model, torch.tensor([[0, 0, 7, 8], [3, 4, 5, 6]]))
    assert statuses(fast) == ["compiled"] * 4
    same_tokens(fast, model, torch.randint(1, 50, (2, 3)), num_beams=2)
    monkeypatch.delattr(engine, "acquire")  # No new length or batch costs a replay.
    same_tokens(fast, model, torch.randint(1, 50, (3, 9)), do_sample=True, max_new_tokens=30)
    same_tokens(fast, model, torch.tensor([[0, 7, 8], [0, 0, 9], [4, 5, 6]]), max_new_tokens=20)


def test_a_sliding_window_and_a_restart(inference):
    config = transformers.MistralConfig(**SMALL, num_key_value_heads=1, intermediate_size=16, sliding_window=4)
    model, ids = transformers.MistralForCausalLM(config).eval(), torch.randint(1, 50, (1, 6))
    same_tokens(orchestrator.compile(model), model, ids)
    traces = len(inference.events("trace"))
    restarted = orchestrator.compile(model, on_miss="error")
    same_tokens(restarted, model, ids, max_new_tokens=20)
    assert (statuses(restarted), len(inference.events("trace"))) == (["loaded"] * 2, traces)
