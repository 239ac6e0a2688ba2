"""The examples in the docs run as they say."""

import json
import os
import runpy
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import torch
from support.models import assert_same
from support.processes import start

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def test_the_server_switches_over_with_the_same_answers(orchestrate):
    server = start(EXAMPLES / "server.py", 0, stderr=subprocess.DEVNULL)
    try:
        url, opener = (
            f"http://127.0.0.1:{server.stdout.readline().strip()}",
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
        )
        answers = []
        while len(answers) < 1200 and not (answers and answers[-1]["compiled"]):
            with opener.open(url, b"[[1, 2, 3, 4], [5, 6, 7, 8]]") as response:
                answers.append(json.load(response))
            time.sleep(0.1)
    finally:
        server.kill()
        server.communicate()
    assert (answers[0]["compiled"], answers[-1]["compiled"]) == (False, True)
    assert_same(torch.tensor(answers[-1]["scores"]), torch.tensor(answers[0]["scores"]))


def torchrun(script):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    done = subprocess.run(
        [*line, script], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, timeout=200
    )
    # Not by the exit status: gloo now and then aborts as Python shuts down, with the plain model too.
    assert len(done.stdout.splitlines()) == 2, done.stderr
    return [[float(word.strip(",:")) for word in row.split()[1::2]] for row in sorted(done.stdout.splitlines())]


def test_replicas_share_one_compile_follow_eager_and_need_not_hit_together(orchestrate, tmp_path):
    source = (EXAMPLES / "fine_tune.py").read_text()
    (tmp_path / "plain.py").write_text(source.replace("orchestrator.compile(model)", "model"))
    expected = torchrun(tmp_path / "plain.py")
    assert_same(torchrun(EXAMPLES / "fine_tune.py"), expected, 1e-3)
    orchestrate.assert_compiled_once()
    orchestrate.assert_loaded(1)
    (tmp_path / "uneven.py").write_text(source.replace("randn(64, 8)", "randn(64 + dist.get_rank(), 8)"))
    first, second = torchrun(tmp_path / "uneven.py")
    assert first[2] == second[2]
    orchestrate.assert_compiled(2)


def test_inside_or_outside_ddp_and_fsdp_the_ranks_train_as_eager_does_and_share_each_compile(orchestrate):
    for _, *errors in torchrun(Path(__file__).parents[1] / "support" / "sharded.py"):
        assert len(errors) == 4
        assert max(errors) < 1e-5
    orchestrate.assert_compiled(2)  # The whole model, and one block.


def test_the_timing_assertion_passes(orchestrate):
    """This session's fixture comes from the installed plugin, as it would in the example's own."""
    runpy.run_path(EXAMPLES / "test_timing.py")["test_four_ranks_share_one_compile"](orchestrate)
