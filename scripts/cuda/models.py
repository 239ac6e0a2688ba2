"""The benchmark's models, with random weights, each with the arguments of one call."""

from typing import Any

import torch
import transformers
from torch import nn

Made = tuple[nn.Module, dict[str, Any]]
_TINY_TRANSFORMER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8}


def bert(tiny: bool) -> Made:
    config = transformers.BertConfig(**(_TINY_TRANSFORMER if tiny else {}))
    return transformers.BertModel(config), {"input_ids": torch.randint(1000, (8, 8 if tiny else 128))}


def resnet(tiny: bool) -> Made:
    """Its norms are fitted to a batch, or its values would grow with each layer."""
    small = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    model = transformers.ResNetModel(transformers.ResNetConfig(**(small if tiny else {})))
    images = torch.randn(8, 3, *[16 if tiny else 224] * 2)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(images)
    return model, {"pixel_values": images}


def llama(tiny: bool) -> Made:
    """The shape of Llama 3.2 1B."""
    large = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
    sizes = _TINY_TRANSFORMER | {"vocab_size": 1000} if tiny else large | {"vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, {"input_ids": torch.randint(1000, (1, 8 if tiny else 128)), "use_cache": False}
