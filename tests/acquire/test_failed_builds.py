"""A build that fails through this machine's fault is not held against the model."""

import errno
import os

import pytest
import torch
from support.models import checked, mlp, statuses

from orchestrator.cache.store import Cache
from orchestrator.compiler.build import inductor


@pytest.mark.parametrize(
    ("fault", "is_remembered"),
    [
        (lambda: bytearray(1 << 60), False),
        (lambda: torch.UntypedStorage(1 << 60), False),
        (lambda: os.close(-1), False),
        (lambda: int("Killed: out of memory"), True),
    ],
    ids=["Python's memory", "torch's memory", "a system call", "Inductor itself"],
)
def test_only_a_fault_that_would_come_again_is_remembered(inference, monkeypatch, fault, is_remembered):
    def fail(*arguments):
        try:
            fault()
        except Exception:
            raise RuntimeError("wrapped, as Inductor does") from None

    monkeypatch.setattr(inductor, "build_library", fail)
    assert statuses(checked(torch.nn.Linear(4, 3), torch.ones(4))) == []
    assert len([*Cache().buckets.glob("*/*/*/*")]) == is_remembered


def test_a_compiler_that_fails_on_a_full_disk_builds_elsewhere_whatever_it_says(inference, monkeypatch, caplog):
    def build(function, inputs, storages, site, path, real=inductor.build_library):
        if path.is_relative_to(inference.cache_dir):
            raise RuntimeError("Auf dem Gerät ist kein Speicherplatz mehr verfügbar")
        return real(function, inputs, storages, site, path)

    def full(*arguments):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(inductor, "build_library", build)
    monkeypatch.setattr(os, "posix_fallocate", full)
    assert statuses(checked(mlp(), torch.randn(2, 4))) == ["compiled"]
    assert "quota exceeded); building for this process alone" in caplog.text
