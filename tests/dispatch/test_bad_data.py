"""Data that the plain model refuses is an error, after which the next good call works."""

import pytest
import torch
import torch.nn.functional as F
from support.models import Lambda, check, checked

import orchestrator

pytestmark = pytest.mark.usefixtures("inference")


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda self, i: F.embedding(i, self.table), [50, -1]),
        (lambda self, i: self.table[i] * 2, [50, -51]),
        (lambda self, i: self.table.index_select(0, i) + self.table[:, 0].gather(0, i)[:, None], [50, -1]),
        (lambda self, i: F.cross_entropy(self.table.t().repeat(500, 1), i), [50, -1]),
        (lambda self, i: self.table.index_add(0, i, torch.ones(4000, 8)).scatter(0, i[:8, None], 1.0), [99]),
    ],
    ids=["embedding", "index", "gather", "label", "scatter"],
)
def test_an_index_out_of_range_is_an_error_and_no_crash(function, bad):
    model, good = Lambda(function, table=torch.randn(50, 8)), torch.randint(50, (4000,))
    fast = checked(model, good)
    for value in bad:
        indices = good.clone()
        indices[3456] = value
        with pytest.raises((IndexError, RuntimeError)):
            model(indices)
        with pytest.raises(orchestrator.IndexOutOfRange, match="out of range"):
            fast(indices)
    check(fast, model, good)


def test_other_bad_data_is_an_error_too():
    model = Lambda(lambda self, a, b: (a // b, torch.linalg.cholesky(torch.diag(a.float())), F.one_hot(a, 4)))
    ones = torch.ones(3).long()
    fast = checked(model, ones, ones.clone())
    with pytest.raises(orchestrator.RunError, match="ZeroDivisionError"):
        fast(ones, ones * 0)
    for bad in (ones * 0, ones * 4):
        with pytest.raises(orchestrator.RunError):
            fast(bad, ones)
    check(fast, model, ones, ones)


def test_a_distribution_validates_its_arguments(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # Any optimizer may have reset it.
    model = Lambda(lambda self, x, scale: torch.distributions.Normal(x, scale).log_prob(x * 2))
    fast = checked(model, torch.randn(3), torch.ones(3))
    with pytest.raises(orchestrator.RunError, match="invalid values") as raised:
        fast(torch.randn(3), -torch.ones(3))
    assert isinstance(raised.value, ValueError)
