"""The models that the benchmark runs, each as a factory. All but the small ones have their published weights."""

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


def minilm(length: int = 128) -> Made:
    return pretrained("AutoModel", MINILM), (), tokens(1, length)


def bert(length: int = 128) -> Made:
    return pretrained("AutoModel", "google-bert/bert-base-uncased"), (), tokens(1, length)


def distilgpt2(length: int = 128) -> Made:
    return pretrained("AutoModelForCausalLM", DECODERS["distilgpt2"]), (), tokens(1, length) | {"use_cache": False}


def resnet50(length: int = 224) -> Made:
    model = pretrained("AutoModelForImageClassification", "microsoft/resnet-50")
    return model, (), {"pixel_values": torch.randn(1, 3, length, length)}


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
