"""Factories for three models from the Hugging Face Hub. The first run downloads them."""

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification


def minilm(batch=1, seq=128):
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    return model, (), tokens(model, batch, seq)


def resnet50(batch=1):
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    return model, (), {"pixel_values": torch.randn(batch, 3, 224, 224)}


def distilgpt2(batch=1, seq=128):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    return model, (), {**tokens(model, batch, seq), "use_cache": False}


def tokens(model, batch, seq):
    ids = torch.randint(model.config.vocab_size, (batch, seq))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
