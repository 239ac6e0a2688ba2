"""The options of a PopTorch job, which have the keys of mmcv's IPU config.

mmcv passes any key on to `poptorch.Options`. This list is closed, so that a mistake is found without the SDK, and so
that no option can name a file that the entry's key does not cover.
"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

_Count = Annotated[int, Meta(ge=1)]
_Index = Annotated[int, Meta(ge=0)]
_Precision = Literal["half", "float16", "float", "float32"]


class _Edge(Struct, forbid_unknown_fields=True):
    layer_to_call: str | _Index
    ipu_id: _Index
    user_id: str | UnsetType = UNSET


class _Half(Struct, forbid_unknown_fields=True):
    loss_scale: Annotated[float, Meta(gt=0)]
    accum_type: _Precision | UnsetType = UNSET
    velocity_accum_type: _Precision | UnsetType = UNSET


_SECTION = {
    "deviceIterations": _Count,
    "replicationFactor": _Count,
    "partialsType": _Precision,
    "availableMemoryProportion": list[Annotated[float, Meta(ge=0, le=1)]],
    "executionStrategy": Literal["SameAsIpu", "ShardedExecution"],
    "randomSeed": _Index,
    "useOfflineIpuTarget": _Count,
    "autoRoundNumIPUs": bool,
    "broadcastBuffers": bool,
    "enableStableNorm": bool,
    "Training": {"gradientAccumulation": _Count, "setAutomaticLossScaling": bool, "setConvolutionDithering": bool},
    "Precision": {"enableStochasticRounding": bool, "enableFloatingPointExceptions": bool},
}
KEYS: dict[str, Any] = _SECTION | {
    "train_cfg": _SECTION,
    "eval_cfg": _SECTION,
    "train_split_edges": list[_Edge],
    "train_ckpt_nodes": list[str],
    "fp16_cfg": _Half,
}
"""Each key's type, or for a table its own keys."""


def resolve(options: dict[str, Any], training: bool) -> dict[str, Any]:
    """What checked `options` mean for one mode. As in mmcv, a section's key replaces the shared one whole."""
    shared = {key: value for key, value in options.items() if key in _SECTION}
    calls = {"useOfflineIpuTarget": 2} | shared | options.get("train_cfg" if training else "eval_cfg", {})
    if training:
        calls["Precision"] = {"enableStochasticRounding": True} | calls.get("Precision", {})
    else:
        calls |= {"replicationFactor": 1, "executionStrategy": "ShardedExecution"}
        calls.pop("Training", None)  # PopTorch refuses accumulation in inference.
    return {
        "training": training,
        "calls": calls,
        "edges": options.get("train_split_edges", []),
        "checkpoints": options.get("train_ckpt_nodes", []) if training else [],
        "fp16": options.get("fp16_cfg"),
    }


def makes_a_pipeline(plan: dict[str, Any]) -> bool:
    """Whether what `resolve` gave spreads the model over two or more IPUs, and pipelines them."""
    is_sharded = plan["calls"].get("executionStrategy") == "ShardedExecution"
    return not is_sharded and len({edge["ipu_id"] for edge in plan["edges"]}) > 1
