"""Real builds for a null GPU, opened and called. `python -m scripts.cuda --device null` runs more of them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from orchestrator import cuda_toolkit


@pytest.mark.skipif(
    not torch.version.cuda or torch.cuda.is_available() or bool(cuda_toolkit.lack()),
    reason="needs a CUDA build of torch, a toolkit and no GPU",
)
def test_a_second_build_works_and_an_entry_serves_another_gpu():
    command = [sys.executable, "-m", "scripts.cuda", "--device=null", "--only=tests", "-k", "second_build or moves"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 2 passed" in done.stdout
