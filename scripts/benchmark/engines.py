"""ONNX Runtime and OpenVINO, in float32 and with torch's number of threads. Both run one ONNX file of fixed shapes."""

import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Tensor) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def export(model: nn.Module, inputs: Inputs, path: Path) -> None:
    if not path.exists():
        wrapped, partial = _FirstOutput(model, [*inputs]).eval(), path.with_suffix(".partial")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(wrapped, (*inputs.values(),), partial, input_names=[*inputs], dynamo=False)
        partial.rename(path)


def onnx_runtime(path: Path, inputs: Inputs) -> Callable[[], Tensor]:
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    arrays = {item.name: inputs[item.name].numpy() for item in session.get_inputs()}
    return lambda: torch.from_numpy(session.run(None, arrays)[0])


def openvino(path: Path, inputs: Inputs) -> Callable[[], Tensor]:
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    # Pinning would hold the calling thread to one core, for the other sides too.
    options |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    compiled = import_module("openvino").Core().compile_model(path, "CPU", options)
    request = compiled.create_infer_request()
    arrays = {item.any_name: inputs[item.any_name].numpy() for item in compiled.inputs}
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])
