"""CUDA goes through the same code. These tests skip without a GPU."""

import copy

import pytest
import torch
from support.learners import batch_norm_net, data
from support.models import assert_same, check, checked, mlp, statuses
from torch import nn

import orchestrator

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_second_process_loads_and_the_target_names_the_capability(inference):
    model, x = mlp().cuda(), torch.randn(2, 4, device="cuda")
    assert [statuses(checked(model, x)) for _ in range(2)] == [["compiled"], ["loaded"]]
    assert "+sm_" in next(inference.cache_dir.glob("v1/buckets/*/*/*/*")).name


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_device_index_is_not_in_the_key(inference):
    found = [statuses(checked(mlp().cuda(index), torch.randn(2, 4).cuda(index))) for index in (0, 1)]
    assert found == [["compiled"], ["loaded"]]


def test_the_current_stream_is_honoured(inference):
    model, x = mlp().cuda(), torch.zeros(2, 4, device="cuda")
    fast = checked(model, x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        found = fast(x.fill_(1))
    torch.cuda.synchronize()
    assert_same(found, model(x))


def test_a_bad_index_does_not_poison_the_context(inference):
    model, ids = nn.Embedding(5, 3).cuda(), torch.arange(5, device="cuda")
    fast = checked(model, ids)
    with pytest.raises(orchestrator.IndexOutOfRange):
        fast(ids + 1)
    check(fast, model, ids)


def test_training_and_a_step_follow_eager(training):
    model, batch = batch_norm_net().cuda(), [tensor.cuda() for tensor in data(batch_norm_net, 4)]
    models = [model, copy.deepcopy(model), copy.deepcopy(model)]
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in models]
    for module, optimizer in zip((model, orchestrator.compile(models[1])), optimizers, strict=False):
        module(*batch).backward()
        optimizer.step()
    orchestrator.compile_step(models[2], optimizers[2])(*batch)
    for other in models[1:]:
        assert_same(other.state_dict(), model.state_dict(), 1e-3)
