"""Compiling on a Ray cluster of three nodes, each with a cache folder of its own."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import caching, ray_models
from support.models import check, mlp, statuses
from support.processes import finish, run, start
from support.s3 import s3, server  # noqa: F401
from support.toolkit import install_toolkit

import orchestrator
from orchestrator.cache import targets
from orchestrator.cache.remote import Link, Remote
from orchestrator.cache.remote.served import Served
from orchestrator.cache.store import Cache
from orchestrator.coordinator.cluster import fitness, shipping
from orchestrator.timing.timeline import Timeline
from scripts import loopback
from scripts.processes import command_line, send
from scripts.seaweed import free_ports

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="Ray has no build for this Python")

COMMAND = "from orchestrator.cli import main; main()"
EXAMPLES = Path(__file__).parents[2] / "docs/examples"


class Fleet:
    def __init__(self, cluster, share_headers):
        self.cluster, self._share_headers = cluster, share_headers
        self.environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
        for node in cluster.nodes:
            share_headers(node.cache_dir)

    def replace(self, node):
        self.cluster.kill(node)
        self.cluster.add_node(self._share_headers)

    @contextlib.contextmanager
    def extra_node(self, **variables):
        node = self.cluster.add_node(**variables)
        try:
            yield node
        finally:
            self.cluster.kill(node)

    def compile(self, *jobs, prelude="", address=None, **variables):
        """Start the command on a manifest of `jobs`."""
        Path("orchestrate.toml").write_text("".join(f"[[job]]\n{job}\n" for job in jobs))
        arguments = "compile", "--json", "--ray", address or self.cluster.address
        return start(f"{prelude}\n{COMMAND}", *arguments, **self.environment, **variables)

    def trapped(self, process):
        """The node on which a worker has walked into the trap, and the worker's id."""
        while not Path("trap").is_symlink():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        place = Path("trap").readlink()
        return next(node for node in self.cluster.nodes if place.is_relative_to(node.cache_dir)), int(place.name)

    def with_a_trap(self, widths, more=""):
        """A job that hangs once, in mid-compile, on a node other than the head."""
        params = f'trap = "{Path("trap").absolute()}", spare = "{self.cluster.nodes[0].cache_dir}"'
        return f'factory = "models.py:net"\nparams = {{ {params} }}\nmatrix = {{ width = {[*widths]} }}\n{more}'


@pytest.fixture(scope="module")
def fleet(orchestrate_cache):
    with loopback.cluster(nodes=3, dashboard=True) as cluster, torch.no_grad():
        first = orchestrate_cache().root
        orchestrator.compile(mlp(), cache_dir=first).prepare(torch.ones(4))  # Or each node would build the headers.
        yield Fleet(cluster, orchestrate_cache)


@pytest.fixture(autouse=True)
def folder(inference, tmp_path, monkeypatch):
    shutil.copy(ray_models.__file__, tmp_path / "models.py")
    monkeypatch.chdir(tmp_path)


def ending(process, status=0):
    """The jobs that the command lists, and what it printed besides."""
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return json.loads(output)["jobs"], errors


def assert_loads_here(*widths):
    for width in widths:
        model, args = ray_models.net(width)
        fast = orchestrator.compile(model, on_miss="error")
        check(fast, model, *args)
        assert statuses(fast) == ["loaded"]


def test_twelve_jobs_finish_although_a_node_is_killed(fleet, orchestrate):
    process = fleet.compile(fleet.with_a_trap(range(1, 13)))
    nodes = {node.cache_dir.name for node in fleet.cluster.nodes}
    fleet.replace(fleet.trapped(process)[0])
    jobs, errors = ending(process)
    assert [(job["name"], job["status"]) for job in jobs] == [(f"net[width={w}]", "compiled") for w in range(1, 13)]
    assert set(re.findall(r"built in (cache-\w+)", errors)) >= nodes
    assert re.findall(r"\[(\d+)/12\]", errors) == [str(count) for count in range(1, 13)]
    orchestrate.assert_compiled(12)
    assert_loads_here(*range(1, 13))


def test_a_frozen_node_loses_no_job(fleet, orchestrate):
    process = fleet.compile(fleet.with_a_trap([1, 2], "ranks = 2"))
    node, _ = fleet.trapped(process)
    send(signal.SIGSTOP, node.processes())
    try:
        jobs, _ = ending(process)
    finally:
        fleet.replace(node)
    assert sorted(job["status"] for job in jobs) == ["compiled", "compiled", "loaded", "loaded"]
    assert_loads_here(1, 2)


def test_equal_jobs_compile_once_and_cached_ones_not_at_all(fleet, orchestrate):
    model, args = ray_models.net(width=2)
    here = orchestrator.compile(model).prepare(*args)
    for name, text in {"generated/sizes.py": "WIDTH = 1", "extra.txt": "2", ".gitignore": "*", ".env": ""}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)

    jobs, _ = ending(
        fleet.compile(
            'factory = "models.py:net"\nparams = { width = 3 }\nmatrix = { unused = [1, 2] }\nranks = 2',
            'factory = "models:with_neighbours"',
            'factory = "models.py:net"\nparams = { width = 2 }',
            'factory = "models.py:raises"',
            'factory = "models.py:split"',
        ),
        status=1,
    )
    *equal, cached, failed, split = jobs
    assert sorted(job["status"] for job in equal) == ["compiled"] + 4 * ["loaded"]
    assert (cached["status"], cached["key"], cached["path"]) == ("loaded", here.key, here.path)
    assert all(Path(job["path"]).is_relative_to(orchestrate.cache_dir) for job in equal)
    assert failed["error"].startswith("ValueError: no such model\n")
    assert f'File "{Path.cwd()}/models.py"' in failed["error"]

    assert split["status"] == "loaded" and Path(split["path"]).is_relative_to(orchestrate.cache_dir)
    orchestrate.assert_compiled(2)
    orchestrate.assert_loaded(6)
    assert len({event.run for event in orchestrate.events()} - {None}) == 1
    assert not [path for node in fleet.cluster.nodes for path in Cache(node.cache_dir).scratches.glob("*")]
    assert_loads_here(3)


def test_distinct_jobs_go_first_also_through_a_ray_client(fleet, orchestrate):
    """No trace ends until the other has begun, so equal jobs that waited in the three slots would wait for ever."""
    job = f'factory = "models.py:meeting"\nparams = {{ place = "{Path.cwd()}", width = %d }}'
    jobs, _ = ending(
        fleet.compile(f"{job % 1}\nmatrix.unused = [1, 2, 3, 4]", job % 2, address=fleet.cluster.client_address)
    )
    assert sorted(job["status"] for job in jobs) == ["compiled"] * 2 + ["loaded"] * 3
    assert all(Path(job["path"]).is_relative_to(orchestrate.cache_dir) for job in jobs)


def test_a_job_is_built_for_the_callers_machine_or_refused(fleet, orchestrate, tmp_path_factory):
    other = tmp_path_factory.mktemp("other") / "torch"
    other.mkdir()
    (other / "__init__.py").touch()
    (other / "version.py").write_text("__version__, git_version = '2.0.1', 'abc'")
    older_cpu = "from orchestrator.cache import targets as t; t.this_host = lambda: t.Host(('x86-64', 'x86-64-v2'))"
    with fleet.extra_node(PYTHONPATH=str(other.parent)):
        (gpu, arm, native, ipu), _ = ending(
            fleet.compile(
                *(f'factory = "models.py:net"\ntarget = "{target}"' for target in ("sm_90", "aarch64", "native")),
                'factory = "models.py:net"\nbackend = "poptorch"\npython = "python3"',
                prelude=older_cpu,
                ORCHESTRATE_NODE_TIMEOUT="1",
            ),
            status=1,
        )
    assert gpu["error"].startswith("no node of the cluster can build for x86-64-v2+sm_90: ")
    assert "has no GPU, like 2 more" in gpu["error"]
    assert f"has torch 2.0.1 abc, and this machine has {torch.__version__}" in gpu["error"]
    assert "is an x86_64 machine" in arm["error"]
    assert arm["error"].endswith("no other joined in 1 s (see ORCHESTRATE_NODE_TIMEOUT)")
    assert ipu["error"].endswith("compile this job without --ray")
    assert Cache().entry(native["key"]).target == "x86-64-v2"
    assert_loads_here(1)


DEMAND = """
    import os, sys, time, ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    ray.init(log_to_driver=False)
    def wanted():
        demands = get_cluster_status(os.environ["RAY_ADDRESS"]).resource_demands.ray_task_actor_demand
        bundles = (each for demand in demands for each in demand.bundles_by_count)
        return {"+".join(sorted(each.bundle)): each.count for each in bundles}
    deadline = time.monotonic() + 280
    for expected in eval(sys.argv[1]):
        while wanted() != expected:
            assert time.monotonic() < deadline, wanted()
            time.sleep(0.2)
        print("seen", flush=True)
"""


def test_jobs_that_no_node_fits_are_demand_until_one_joins(fleet, tmp_path_factory):
    # Only the caller and the node that joins have this torch, which is the real one under another number.
    version = tmp_path_factory.mktemp("other") / "version.py"
    version.write_text("__version__, git_version = '9.9', 'abc'")
    (version.parent / "sitecustomize.py").write_text(
        f"import runpy; real = runpy.run_path; runpy.run_path = lambda path: real({str(version)!r})"
    )
    Cache().entries.mkdir()  # For a new cache each slot would import Inductor, which takes seconds.
    watcher = start(DEMAND, [{"CPU": 2, "CPU+GPU": 1}, {"CPU+GPU": 1}, {}], **fleet.environment)
    jobs = 'factory = "models.py:raises"\nranks = 2', 'factory = "models.py:raises"\ntarget = "sm_90"'
    process = fleet.compile(*jobs, PYTHONPATH=str(version.parent), ORCHESTRATE_NODE_TIMEOUT="900")
    try:
        assert "seen\n" in iter(watcher.stdout.readline, ""), watcher.stderr.read()
        with fleet.extra_node(PYTHONPATH=str(version.parent)):
            assert "seen\n" in iter(watcher.stdout.readline, "")
            told = "".join(itertools.takewhile(lambda line: not line.startswith("[2/3]"), process.stderr))
        assert told.count("waiting up to 900 s for another to join") == 2
        assert re.search(r"\[1/3] raises rank \d: failed", told), "its factory has run on the new node"
        process.send_signal(signal.SIGINT)
        assert "seen" in finish(watcher)
    finally:
        for each in (watcher, process):
            each.kill()
            each.wait()


def test_an_interrupted_caller_that_stays_connected_leaves_no_worker(fleet):
    program = """
        import sys, orchestrator, ray
        ray.init()
        try:
            orchestrator.compile_all([orchestrator.Job("models.py:net", params={"trap": sys.argv[1]})], ray="auto")
        except KeyboardInterrupt:
            print(ray.is_initialized(), flush=True)
            input()
    """
    process = start(program, Path("trap").absolute(), **fleet.environment)
    node, worker = fleet.trapped(process)
    process.send_signal(signal.SIGINT)
    assert "True\n" in iter(process.stdout.readline, "")  # Ray prints its news of the dead nodes there too.
    deadline = time.monotonic() + 30
    while Path(f"/proc/{worker}/cwd").exists() or any(Cache(node.cache_dir).scratches.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    process.stdin.write("\n")
    finish(process)


def test_a_ray_client_that_loses_its_connection_says_so_and_ends(fleet):
    Cache().entries.mkdir()
    head, address = fleet.cluster.nodes[0], fleet.cluster.client_address
    job = f'factory = "models.py:waits"\nparams.trap = "{Path("trap").absolute()}"'
    process = fleet.compile(job, address=address, RAY_CLIENT_RECONNECT_GRACE_PERIOD="0")
    fleet.trapped(process)
    send(signal.SIGKILL, [pid for pid in head.processes() if b"specific-server" in command_line(pid)])
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 1
    assert f"orchestrate: the connection to the Ray cluster at '{address}' was lost\n" in errors, errors


def test_the_example_runs_as_a_ray_job(fleet):
    command = [Path(sysconfig.get_path("scripts"), "orchestrate"), "compile", "--ray", "auto"]
    arguments = ["job", "submit", "--address", fleet.cluster.dashboard, "--working-dir", EXAMPLES / "ray"]
    arguments += ["--", *command]
    output = run("from ray.scripts.scripts import main; main()", *arguments, **fleet.cluster.environment)
    assert "2 compiled, 2 loaded in" in output
    head = Cache(fleet.cluster.nodes[0].cache_dir)
    Timeline(head.root, head.logs).assert_compiled(2)


USERS = """
    import json, os, shutil, sys, ray

    def use():
        import torch, orchestrator
        torch.manual_seed(0)
        model, x = torch.nn.Linear(5, 7), torch.randn(3, 5)
        with torch.no_grad(), orchestrator.compile(model) as fast:
            torch.testing.assert_close(fast(x), model(x))
        return fast.outcomes[0].status, fast.outcomes[0].path, shutil.which("g++")

    @ray.remote
    class Actor:
        def use(self):
            return use()

    remote = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "ORCHESTRATE_REMOTE"))}
    ray.init(runtime_env={"env_vars": remote}, log_to_driver=False)
    first, *rest = ({"label_selector": {"ray.io/node-id": node}} for node in sys.argv[1:])
    actors = [Actor.options(**place).remote() for place in rest]
    print(json.dumps(ray.get([ray.remote(use).options(**first).remote(), *(actor.use.remote() for actor in actors)])))
"""


@pytest.mark.usefixtures("s3")
def test_tasks_and_actors_share_one_compile_through_s3(fleet, tmp_path):
    nodes = [*fleet.cluster.nodes]
    uses = json.loads(run(USERS, *(node.id for node in nodes), **fleet.environment))
    assert sorted(status for status, _, _ in uses) == ["compiled", "loaded", "loaded"]
    assert all(Path(path).is_relative_to(node.cache_dir) for (_, path, _), node in zip(uses, nodes, strict=True))

    (tmp_path / "bash").symlink_to(shutil.which("bash"))  # Ray starts its workers with it.
    with fleet.extra_node(PATH=str(tmp_path)) as new:
        [(status, path, compiler)] = json.loads(run(USERS, new.id, **fleet.environment))
    assert (status, compiler) == ("loaded", None) and Path(path).is_relative_to(new.cache_dir)


SERVE = """
    import http.client, json, os, sys, time
    import ray, torch
    from ray import serve
    sys.path.insert(0, folder := sys.argv[1])
    import scorer

    remote = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "ORCHESTRATE_REMOTE"))}
    ray.init(runtime_env={"env_vars": remote | {"PYTHONPATH": folder}}, log_to_driver=False)
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": (port := int(sys.argv[2]))})
    rows, answers = torch.randn(3, 16), []
    body = json.dumps(rows.tolist()).encode()

    def begin():
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/", headers={"Content-Length": len(body)})
        return connection

    def complete(connection):
        connection.send(body)
        answers.append(json.load(connection.getresponse()))
        torch.testing.assert_close(torch.tensor(answers[-1]["scores"]), scorer.load_model()(rows).detach())

    def replicas():
        return serve.status().applications["default"].deployments["Scorer"].replica_states.get("RUNNING")

    try:
        serve.run(scorer.app)
        assert replicas() == 1
        load = [begin() for _ in range(8)]  # Requests that are slow to arrive are load that needs no CPU.
        while replicas() != 3:
            time.sleep(0.2)
        while len({answer["replica"] for answer in answers}) < 3:
            complete(load.pop(0))
            load.append(begin())
        print(json.dumps(sorted({answer["replica"]: answer["executable"] for answer in answers}.values())))
        for connection in load:
            complete(connection)
    finally:
        serve.shutdown()
"""


@pytest.mark.usefixtures("s3")
def test_serve_replicas_that_scale_from_one_to_three_share_one_compile(fleet):
    output = run(SERVE, EXAMPLES / "serve", *free_ports(1), **fleet.environment)
    assert '["compiled", "loaded", "loaded"]' in output
    caches = [Cache(node.cache_dir) for node in fleet.cluster.nodes]
    assert [len(Timeline(cache.root, cache.logs).events("outcome", job="Ranker")) for cache in caches] == [1, 1, 1]


@pytest.mark.usefixtures("s3")
def test_a_served_cache_reads_and_writes_its_own_remote(tmp_path):
    def on_a_node(name):
        caller, node = Cache(tmp_path / name), Cache(tmp_path / f"{name}-node")
        return caching.acquire(node, "a", remote=Remote(node, Link(Served(caller), name)))

    assert [on_a_node("first"), on_a_node("second")] == ["compiled", "loaded"]
    assert all(Cache(tmp_path / name).entry(caching.key_of("a")) for name in ("first", "second"))


def test_an_address_where_nothing_listens_fails_at_once(fleet):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        process = start(COMMAND, "compile", "models.py:net", "--ray", address, **fleet.environment)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert errors.startswith(f"orchestrate: cannot join the Ray cluster at '{address}': ")


def test_a_caller_that_is_no_node_is_told_what_to_do(fleet):
    """In a process namespace of its own it sees no raylet, as on another machine."""
    alone = ["unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*alone, "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    command = [*alone, sys.executable, "-c", COMMAND, "compile", "models.py:net", "--ray", fleet.cluster.address]
    done = subprocess.run(command, env=os.environ | fleet.environment, capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"ray://127.0.0.1:10001, or first run `ray start --address={fleet.cluster.address} " in done.stderr


@pytest.mark.parametrize(
    ("nvidia_smi", "toolkit", "objection"),
    [
        ("exit 9", ".", "cannot list its GPUs, since nvidia-smi fails (CalledProcessError)"),
        ("echo 9.0", "missing", "has no CUDA toolkit; install one, or name its folder in CUDA_HOME"),
        ("echo 9.0", ".", None),
    ],
)
def test_trouble_with_gpus_bars_a_node_from_gpu_jobs_only(tmp_path, monkeypatch, nvidia_smi, toolkit, objection):
    Path("nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    install_toolkit(Path(), monkeypatch)
    monkeypatch.setenv("CUDA_HOME", toolkit)
    node, cpu = fitness.facts(has_gpus=True), targets.this_host().levels[0]
    assert [fitness.objection(node, node, target) for target in (cpu, f"{cpu}+sm_90")] == [None, objection]


def test_without_ray_the_error_names_the_extra():
    process = start(f"import sys; sys.modules['ray'] = None\n{COMMAND}", "compile", "models.py:net", "--ray", "auto")
    output, errors = process.communicate()
    assert (process.returncode, output, errors.count("\n")) == (2, "", 1)
    assert "orchestrate[ray]" in errors


def test_what_is_shipped(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shipping, "LARGEST_FILE", 100)
    sent = ["app/data/a.txt", "app/run.py", "far/away/__init__.py", "far/away/net.py", "far/near.py", "lib/own/x.py"]
    kept = ["app/.env", "app/cache/x", "app/env/pyvenv.cfg", "app/__pycache__/x", "app/weights", "lib/other.py"]
    for name in (*sent, *kept):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(bytes(101 if name == "app/weights" else 10))
    Path("app/data/loop").symlink_to(tmp_path / "app")
    Path("app/broken").symlink_to("nowhere")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    factories = ("run.py:f", "../far/away/net.py:f", f"{tmp_path}/far/near.py:f", "own.x:f", "torch.nn:ReLU")
    jobs = [orchestrator.Job(factory, directory=str(tmp_path / "app")) for factory in factories]

    root = tmp_path / "node"
    mirror = Path(f"{root}{tmp_path}")
    assert shipping.pack(jobs, tmp_path / "app/cache").unpack(root) == [str(mirror / "lib")]
    assert sorted(str(path.relative_to(mirror)) for path in root.rglob("*") if path.is_file()) == sent
    assert "app/weights" in caplog.text
    for job in (shipping.moved(job, root) for job in jobs[:3]):
        assert Path(job.directory, job.source).resolve(strict=True).is_relative_to(mirror)

    monkeypatch.setattr(shipping, "MOST_BYTES", 15)
    with pytest.raises(orchestrator.UsageError, match="app takes the code for the cluster past"):
        shipping.pack(jobs, tmp_path / "app/cache")


@pytest.mark.parametrize(
    ("differences", "target", "objection"),
    [
        ({}, "x86-64-v4", None),
        ({"gpus": {"sm_90"}}, "x86-64-v3+sm_90", None),
        ({"gpus": {"sm_80", "sm_90"}}, "x86-64-v3+sm_90", "has GPUs of kind sm_80, sm_90"),
        ({"machine": "aarch64"}, "aarch64", None),
        ({"machine": "aarch64"}, "x86-64", "is an aarch64 machine"),
        ({"has_compiler": False}, "x86-64", "has no C++ compiler"),
        ({"orchestrate": "b"}, "x86-64", "has another Orchestrate (source b, and here a)"),
    ],
)
def test_which_nodes_fit(differences, target, objection):
    caller = fitness.Facts("2.13", "a", "x86_64", has_compiler=True, gpus=frozenset())
    assert fitness.objection(caller._replace(**differences), caller, target) == objection
