"""The driver's view of the cluster: which nodes are alive, and which of them can build for a target."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from . import fitness

_probe: Any = ray.remote(num_cpus=0)(fitness.facts)
_PROBE_TIME = 5.0
"""Seconds in which a healthy node answers its probe, which needs a new Ray worker."""
_LONGEST_PROBE = 120.0
"""Seconds after which no job waits any longer for a node that Ray calls alive, and that does not answer."""


@dataclass
class _Node:
    name: str
    cpus: int
    probe: Any
    joined: float = field(default_factory=time.monotonic)
    facts: fitness.Facts | str | None = None
    """None until the probe returns, and a string if it failed."""


def among(*nodes: str) -> dict[str, str]:
    """A label selector. If all of these nodes are dead, Ray lets the task wait for ever."""
    return {"ray.io/node-id": f"in({','.join(nodes)})"}


def outside(*nodes: str) -> dict[str, str]:
    """A label selector for any other node, one that has yet to start included."""
    return {"ray.io/node-id": f"!in({','.join(nodes)})"} if nodes else {}


class Nodes:
    """The live nodes that have CPUs to give."""

    def __init__(self) -> None:
        self._caller = fitness.facts()
        self._nodes: dict[str, _Node] = {}

    def refresh(self) -> set[str]:
        """Probe the nodes that have joined. Gives those that have died, as a frozen one has once Ray gives up on it."""
        alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1}
        for id_ in alive.keys() - self._nodes.keys():
            resources = alive[id_]["Resources"]
            probe = _probe.options(label_selector=among(id_)).remote("GPU" in resources)
            self._nodes[id_] = _Node(f"{alive[id_]['NodeManagerHostname']} ({id_[:6]})", int(resources["CPU"]), probe)
        dead = self._nodes.keys() - alive.keys()
        for id_ in dead:
            del self._nodes[id_]
        return dead

    def probes(self) -> list[Any]:
        """Those that have not returned. Give each to `learn` when it has."""
        return [node.probe for node in self._nodes.values() if node.facts is None]

    def is_settling(self) -> bool:
        """Whether an answer is due soon. Work submitted meanwhile would crowd onto the nodes that answered first."""
        return self._has_probe_younger_than(_PROBE_TIME)

    def is_answer_due(self) -> bool:
        """Whether a slow node may yet turn out to fit."""
        return self._has_probe_younger_than(_LONGEST_PROBE)

    def learn(self, probe: Any) -> None:
        node = next(node for node in self._nodes.values() if node.probe == probe)
        try:
            node.facts = ray.get(probe)
        except RayError as error:
            node.facts = f"cannot run Orchestrate ({str(error).strip().splitlines()[-1]})"

    def cpus(self, ids: list[str] | None = None) -> int:
        return sum(self._nodes[id_].cpus for id_ in ids or self._nodes)

    def fit_for(self, target: str) -> list[str]:
        return sorted(id_ for id_, node in self._nodes.items() if not self._objection(node, target))

    def unfit_for(self, target: str) -> list[str]:
        return sorted(self._nodes.keys() - self.fit_for(target))

    def refusal(self, target: str) -> str:
        """Why no node is fit for `target`."""
        names = defaultdict(list)
        for node in self._nodes.values():
            names[self._objection(node, target)].append(node.name)
        reasons = [
            f"node {first} {objection}" + f", like {len(rest)} more" * bool(rest)
            for objection, (first, *rest) in names.items()
        ]
        return f"no node of the cluster can build for {target}: {'; '.join(reasons) or 'none has a CPU for tasks'}"

    def _has_probe_younger_than(self, seconds: float) -> bool:
        return any(node.facts is None and time.monotonic() - node.joined < seconds for node in self._nodes.values())

    def _objection(self, node: _Node, target: str) -> str | None:
        if isinstance(node.facts, fitness.Facts):
            return fitness.objection(node.facts, self._caller, target)
        return node.facts or "has not answered"
