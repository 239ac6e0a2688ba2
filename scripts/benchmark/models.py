"""The models that the benchmark runs, each as a factory. They have their published weights, unless they say not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Made = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DECODERS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def tiny(length: int = 4, seed: int = 0) -> Made:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    return model.eval(), (torch.randn(length, 32),), {}


def minilm(length: int = 128, batch: int = 1) -> Made:
    return pretrained("AutoModel", MINILM), (), tokens(batch, length)


def bert(length: int = 128, batch: int = 1) -> Made:
    return pretrained("AutoModel", "google-bert/bert-base-uncased"), (), tokens(batch, length)


def roberta(length: int = 128, batch: int = 1) -> Made:
    return pretrained("AutoModel", "FacebookAI/roberta-base"), (), tokens(batch, length)


def distilgpt2(length: int = 128) -> Made:
    return pretrained("AutoModelForCausalLM", DECODERS["distilgpt2"]), (), tokens(1, length) | {"use_cache": False}


def smollm2(length: int = 128) -> Made:
    return pretrained("AutoModelForCausalLM", DECODERS["smollm2"]), (), tokens(1, length) | {"use_cache": False}


def whisper(length: int = 3000, batch: int = 1) -> Made:
    """The encoder, on 30 seconds of sound."""
    encoder: Any = pretrained("AutoModel", "openai/whisper-tiny").encoder
    return encoder, (), {"input_features": torch.randn(batch, 80, length)}


def vit(length: int = 224, batch: int = 1) -> Made:
    return pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224"), (), images(batch, length)


def resnet50(length: int = 224, batch: int = 1) -> Made:
    return pretrained("AutoModelForImageClassification", "microsoft/resnet-50"), (), images(batch, length)


def mobilenet(length: int = 224, batch: int = 1) -> Made:
    """MobileNetV2 with random weights. Its norms are fitted to a batch, or its values would dwindle to nothing."""
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(transformers.MobileNetV2Config())
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, length, length)], model)
    return model.eval(), (), images(batch, length)


class Pruning(nn.Module):
    """MiniLM, then a head on only those tokens that score high. No one graph can hold that, so it is split."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.score = pretrained("AutoModel", MINILM), nn.Linear(384, 1)
        self.head = nn.Sequential(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384))

    def forward(self, **tokens: torch.Tensor) -> Any:
        hidden = self.encoder(**tokens).last_hidden_state
        scores = self.score(hidden)[..., 0]
        return self.head(hidden[scores > scores.mean()]).mean(0)


def pruning(length: int = 128, batch: int = 1) -> Made:
    return Pruning().eval(), (), tokens(batch, length)


def layers(length: int) -> Made:
    """A narrow decoder with that many layers and random weights."""
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": length}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("llama", vocab_size=5000, **sizes))
    return model.eval(), (), tokens(1, 16) | {"use_cache": False}


# The factory, the batch, and the tokens, frames or pixels along a side.
CALLS: dict[str, tuple[Callable[[int, int], Made], int, int]] = {
    "MiniLM, 1 x 16": (minilm, 1, 16),
    "MiniLM, 1 x 128": (minilm, 1, 128),
    "MiniLM, 3 x 75": (minilm, 3, 75),
    "MiniLM, 16 x 64": (minilm, 16, 64),
    "BERT-base, 1 x 16": (bert, 1, 16),
    "BERT-base, 1 x 128": (bert, 1, 128),
    "ViT-base, 1": (vit, 1, 224),
    "ResNet-50, 1": (resnet50, 1, 224),
    "ResNet-50, 8": (resnet50, 8, 224),
    "MobileNetV2, 1": (mobilenet, 1, 224),
    "MobileNetV2, 8": (mobilenet, 8, 224),
    "Split MiniLM, 1 x 128": (pruning, 1, 128),
    "RoBERTa-base, 1 x 128": (roberta, 1, 128),
    "Whisper-tiny encoder, 1": (whisper, 1, 3000),
}


def minilm_classifier() -> Made:
    """Without dropout, so that every way of training it can be checked against eager."""
    settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = pretrained("AutoModelForSequenceClassification", MINILM, **settings)
    return model.train(), (), tokens(8, 64) | {"labels": torch.randint(2, (8,))}


class Classifier(nn.Sequential):
    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return nn.functional.cross_entropy(super().forward(x), labels)


def tiny_classifier() -> Made:
    return Classifier(*tiny()[0]).train(), (torch.randn(16, 32), torch.randint(8, (16,))), {}


def pretrained(kind: str, name: str, **settings: Any) -> nn.Module:
    import transformers

    torch.manual_seed(0)
    model: nn.Module = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **settings).eval()
    for weight in model.parameters():  # They are mapped lazily, and no side should pay for reading the disk.
        weight.sum()
    return model


def tokens(batch: int, length: int) -> dict[str, Any]:
    ids = torch.randint(1000, 5000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def images(batch: int, length: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(batch, 3, length, length)}


def fetch(works: list[str]) -> dict[str, float]:
    """Download the models of these `CALLS`, whose trials have no network."""
    for factory, _, length in {CALLS[work][0]: CALLS[work] for work in works}.values():
        factory(length, 1)
    return {}


def training_step(run: Callable[..., Any], optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    def step(*args: Any, **kwargs: Any) -> Any:
        output = run(*args, **kwargs)
        getattr(output, "loss", output).backward()
        optimizer.step()
        optimizer.zero_grad()
        return output

    return step


def first(output: Any) -> torch.Tensor:
    tensor: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return tensor


def check(found: Any, expected: Any) -> None:
    torch.testing.assert_close(first(found), first(expected), atol=1e-3, rtol=1e-3)
