"""`orchestrate report`, on a log in which six ranks wait for one compile."""

import json
import os
import re
import shutil
import subprocess

import pytest
from support.caching import command

from orchestrator.cache.store import Cache
from orchestrator.timing.log import Event

NASTY = "</script><img src=x onerror=\"document.title='ran'\">$data\x1b[2J"


def log(process, job, run, *phases):
    cache = Cache()
    events = [Event(name, "k" * 32, job, run, "host", process, 1e9 + at, took, more) for name, at, took, more in phases]
    with (cache.make_folder(cache.logs) / f"host-{process}-{0:016x}.jsonl").open("a") as file:
        file.writelines(json.dumps(event._asdict()) + "\n" for event in events)
        file.write('{"phase": "lo')


@pytest.fixture
def ranks(orchestrate):
    won = {"lock": "l", "acquired": True}
    compiled = ("outcome", 0, 10.5, {"status": "compiled", "cause": "empty"})
    log(1, "rank 0", "first", compiled, ("lock_wait", 0, 0, won), ("lock_held", 0, 10, won), ("compile", 1, 9, {}))
    for rank in range(1, 6):
        loaded = ("outcome", 0, 10.25, {"status": "loaded", "saved": 9})
        log(rank + 1, f"rank {rank}", "first", loaded, ("lock_wait", 0, 10, won), ("load", 10, 0.25, {}))
    log(7, NASTY, "second", ("outcome", 20, 1, {"error": "CompileError"}), ("trace", 20, 1, {}), ("load", 20.5, 1, {}))


def report(*arguments):
    return json.loads(command("report", "--json", *arguments).stdout)


def test_a_run_adds_up(ranks):
    summary = report("--run", "fir")
    expected = {"run": "first", "processes": 6, "elapsed": 10.5, "hits": 5, "causes": {"empty": 1}, "saved": 45}
    assert summary.items() >= expected.items()
    totals = {phase["phase"]: phase["total"] for phase in summary["phases"]}
    assert totals == {"lock_wait": 50, "lock_held": 10, "compile": 9, "load": 1.25}
    assert (summary["slowest"][0]["job"], summary["waits"][-1]["job"]) == ("rank 0", "rank 0")


def test_the_last_run_the_whole_cache_and_an_unknown_run(ranks):
    assert report("--run", "last").items() >= {"run": "second", "processes": 1, "failed": 1}.items()
    assert report()["processes"] == 7
    unknown = command("report", "--run", "third")
    assert unknown.returncode == 2 and "first, second" in unknown.stderr


def test_the_text_spells_out_control_characters(ranks):
    text = command("report").stdout
    assert "5 hits, 1 miss (1 empty), 1 failed, 45.00 s of compiling saved" in text
    assert r"\x1b[2J" in text and "\x1b" not in text


def test_an_empty_cache(orchestrate, tmp_path):
    done = command("report", "--html", tmp_path / "page.html", "--trace", tmp_path / "trace.json")
    assert "no events" in done.stdout
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"] == []
    assert command("report", "--run", "last").returncode == 2


def test_the_trace_nests_what_nests_and_parts_what_overlaps(ranks, tmp_path):
    report("--trace", tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(record["ph"] == "M" for record in records) == 7

    def slices(job):
        return [(r["name"], r["tid"], r["ts"], r["dur"]) for r in records if r["args"].get("job") == job]

    assert slices("rank 1") == [
        ("outcome", 1, 0, 10_250_000),
        ("lock_wait", 1, 0, 10_000_000),
        ("load", 1, 10_000_000, 250_000),
    ]
    assert [track for _, track, _, _ in slices(NASTY)] == [1, 1, 2]


def test_the_page_is_whole_and_names_stay_text(ranks, tmp_path):
    report("--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<img" not in page and "://" not in page
    lanes = json.loads(re.search('application/json">(.*?)</script>', page)[1])["lanes"]
    assert {lane["name"] for lane in lanes} == {NASTY, *(f"rank {rank}" for rank in range(6))}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_a_browser_draws_five_waits_beside_one_compile(ranks, tmp_path):
    page = tmp_path / "page.html"
    report("--html", page)
    with page.open("a") as file:
        file.write("""<script>
            const at = n => pen.getImageData(x(8e6), AXIS + n * LANE + 7, 1, 1).data.slice(0, 3).join();
            document.title = lanes.map((lane, n) => lane.result + ":" + at(n)).sort().join(" ");
        </script>""")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    browser = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run([*browser, page.as_uri()], capture_output=True, text=True, timeout=120).stdout
    blue, blank, orange = "compiled:0,114,178", "failed:246,248,250", "loaded:230,159,0"
    assert re.search("<title>(.*)</title>", shown)[1].split() == [blue, blank, *[orange] * 5]
