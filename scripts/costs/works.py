"""The models and programs whose costs are measured."""

import multiprocessing
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import orchestrator

from ..benchmark import models


class Work(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_gradients: bool = False
    dynamic: Any = False

    def prepare(self) -> None:
        with torch.set_grad_enabled(self.has_gradients):
            orchestrator.compile(self.function, fullgraph=True, dynamic=self.dynamic).prepare(*self.args, **self.kwargs)


def in_a_child(function: Callable[..., str], *args: Any) -> str:
    """What the function returns in a forked process, or else how it fails."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def serve() -> None:
        try:
            writer.send(function(*args))
        except Exception as error:
            writer.send(f"fails with {type(error).__name__}: {error}".splitlines()[0][:200])

    child = context.Process(target=serve)
    child.start()
    writer.close()
    child.join()
    return f"ends with status {child.exitcode}" if child.exitcode else reader.recv()


def _in_bfloat16(made: models.Made) -> Work:
    module, args, kwargs = made
    narrow = {name: x.bfloat16() if name == "pixel_values" else x for name, x in kwargs.items()}
    return Work(module.bfloat16(), args, narrow)


def _text_classifier(**settings: Any) -> Work:
    """With its dropout."""
    module = models.pretrained("AutoModelForSequenceClassification", models.MINILM, **settings)
    return Work(module.train(), (), models.tokens(8, 64) | {"labels": torch.randint(2, (8,))}, True)


def _with_free_axes(made: models.Made) -> Work:
    return Work(*made, dynamic={name: {0: "batch", 1: "length"} for name in made[2]})


def _shallow_resnet() -> Work:
    """ResNet-50 with one block of each kind, and random weights."""
    import transformers

    torch.manual_seed(0)
    module = transformers.AutoModel.from_config(transformers.ResNetConfig(depths=[1, 1, 1, 1]))
    return Work(module.eval(), (), models.images(1, 224))


CHECKED: dict[str, Callable[[], Work]] = {
    "MiniLM, 1 x 128": lambda: Work(*models.minilm()),
    "MiniLM, 16 x 64": lambda: Work(*models.minilm(64, 16)),
    "MiniLM, 1 x 128, bfloat16": lambda: _in_bfloat16(models.minilm()),
    "MiniLM, 8 x 64, training with dropout": _text_classifier,
    "BERT-base, 1 x 128": lambda: Work(*models.bert()),
    "BERT-base, 1 x 128, bfloat16": lambda: _in_bfloat16(models.bert()),
    "DistilGPT2, 1 x 128": lambda: Work(*models.distilgpt2()),
    "DistilGPT2, 1 x 128, bfloat16": lambda: _in_bfloat16(models.distilgpt2()),
    "SmolLM2, 1 x 128": lambda: Work(*models.smollm2()),
    "SmolLM2, 1 x 128, bfloat16": lambda: _in_bfloat16(models.smollm2()),
    "ViT-base, 1": lambda: Work(*models.vit()),
    "Whisper-tiny encoder, 1": lambda: Work(*models.whisper()),
    "ResNet-50, 8": lambda: Work(*models.resnet50(224, 8)),
    "ResNet-50, 1, bfloat16": lambda: _in_bfloat16(models.resnet50()),
}

MODELS: dict[str, Callable[[], Work]] = {
    "MiniLM": lambda: Work(*models.minilm()),
    "DistilGPT2": lambda: Work(*models.distilgpt2()),
    "ResNet": _shallow_resnet,
    "free axes": lambda: _with_free_axes(models.minilm()),
    "training": lambda: _text_classifier(num_hidden_layers=1),
}


def _program(function: Callable[..., Any], *shapes: tuple[int, ...], **kind: Any) -> Callable[[], Work]:
    trainable = kind.get("has_gradients", False)
    return lambda: Work(function, tuple(torch.randn(shape, requires_grad=trainable) for shape in shapes), {}, **kind)


def _swap(x: Tensor, y: Tensor) -> None:
    first = x.clone()
    x.copy_(y)
    y.copy_(first)


def _shift(x: Tensor) -> None:
    x[1:] = x[:-1].clone()


_SQUARE = (512, 512)
_FREE = {"x": {0: "rows", 1: "columns"}}
PROGRAMS: dict[str, Callable[[], Work]] = {
    "trusted operators": _program(lambda x: (x * 2).expm1() + 1, _SQUARE),
    "no formulas": _program(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear").relu(), (1, 32, 64, 64)),
    "calls in full": _program(lambda x: x.histc(8, -1, 1), (64, 64)),
    "errors heeded": _program(lambda x, row: x.index_put((x[:, 0] > 0,), row), _SQUARE, (512,)),
    "no patterns": _program(lambda q, k, v: (q @ k.mT / 8.0).softmax(-1) @ v, *[(1, 12, 128, 64)] * 3),
    "no constant folding": _program(lambda x, y: x * 0 + y, _SQUARE, _SQUARE),
    "copies kept": _program(_swap, _SQUARE, _SQUARE),
    "sound writes in place": _program(_shift, _SQUARE),
    "sources computed first": _program(lambda x: x.copy_((x * 2).t()), _SQUARE),
    "views kept": _program(lambda x, w: x.sin().unfold(1, 64, 16) * w, (16, 4096), (64,), has_gradients=True),
    "reductions over one axis": _program(lambda x, y: (x.permute(2, 0, 1) * y).sum(0), (64, 64, 64), (64, 64, 64)),
    "even splits": _program(lambda x, y: x.repeat_interleave(9)[:500] * y, (56,), (512, 500)),
    "cascades": _program(lambda x: x.softmax(1), (2048, 128), dynamic=_FREE),
    "signed zeros in clamps": _program(lambda x: F.relu6(x), _SQUARE),
    "casts kept": _program(lambda x: x * torch.arange(512).bool().long(), _SQUARE),
    "floats not folded": _program(lambda x: x * (torch.full_like(x, 2.0) * 0.5 + 1), _SQUARE),
    "lanes in 64 bits": _program(lambda x: x + torch.arange(512) * 3, _SQUARE),
    "positive dividends": _program(
        lambda x: (x.t() + 1).flatten().repeat_interleave(2).flip(0), (4096, 3), dynamic={"x": {0: "rows"}}
    ),
    "running mean": _program(lambda x: F.layer_norm(x, (384,)), (128, 384)),
    "eager's gradients": _program(lambda x: x.prod(1), (4096, 16), has_gradients=True),
    "numbers in 16 bits": _program(lambda x, scale: x.bfloat16() * scale - 1.7, _SQUARE, ()),
    "sums from zero": _program(lambda x: x.sum(0), (4, 65536)),
    "layout of batch norms": _program(lambda x: F.batch_norm(x.mT, None, None, training=True), (8, 256, 128)),
}
"""For a cure, a small program in which it matters."""
