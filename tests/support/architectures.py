"""Architectures from transformers and plain torch, in small configurations. Each gives a model and its keywords."""

import torch
import transformers as hf
from torch import nn

TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 60}
IMAGE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
IMAGE |= {"image_size": 16, "patch_size": 4}


def text(**more):
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    return {"input_ids": torch.randint(3, 60, (2, 7)), "attention_mask": mask, **more}


def image(size=16):
    return {"pixel_values": torch.randn(2, 3, size, size)}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), nn.GRU(12, 3, batch_first=True)

    def forward(self, x):
        y, state = self.lstm(x)
        return self.gru(y)[0], state


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1), nn.InstanceNorm2d(8))
        self.up, self.out = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(20, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(skip)
        return self.out(
            torch.cat([skip, self.up(low), nn.functional.interpolate(low, scale_factor=2, mode="bilinear")], 1)
        )


def whisper_encoder():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 8, "max_source_positions": 10}
    config = hf.WhisperConfig(**sizes, encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=32)
    return hf.WhisperModel(config).encoder, {"input_features": torch.randn(2, 8, 20)}


def t5():
    config = hf.T5Config(vocab_size=60, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return hf.T5ForConditionalGeneration(config), text(decoder_input_ids=torch.randint(60, (2, 3)))


def bart():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = hf.BartConfig(vocab_size=60, **sizes, encoder_attention_heads=2, decoder_attention_heads=2)
    return hf.BartModel(config), text(decoder_input_ids=torch.randint(60, (2, 3)))


def transformer():
    masks = {
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(3),
        "src_key_padding_mask": text()["attention_mask"] == 0,
    }
    return nn.Transformer(8, 2, 1, 1, 16, batch_first=True), {
        "src": torch.randn(2, 7, 8),
        "tgt": torch.randn(2, 3, 8),
        **masks,
    }


ARCHITECTURES = {
    "RoBERTa": lambda: (hf.RobertaModel(hf.RobertaConfig(**TEXT)), text(output_hidden_states=True)),
    "DeBERTa-v2": lambda: (hf.DebertaV2Model(hf.DebertaV2Config(**TEXT, relative_attention=True)), text()),
    "Qwen2": lambda: (hf.Qwen2ForCausalLM(hf.Qwen2Config(**TEXT, num_key_value_heads=1)), text()),
    "GPT-NeoX": lambda: (hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT)), text(labels=torch.randint(60, (2, 7)))),
    "T5": t5,
    "BART": bart,
    "ViT": lambda: (hf.ViTModel(hf.ViTConfig(**IMAGE)), image()),
    "Swin": lambda: (
        hf.SwinModel(hf.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4)),
        image(),
    ),
    "ConvNeXt": lambda: (
        hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
        image(),
    ),
    "Whisper's encoder": whisper_encoder,
    "LSTM and GRU": lambda: (Recurrent(), {"x": torch.randn(2, 5, 4)}),
    "U-Net": lambda: (UNet(), {"x": torch.randn(2, 3, 8, 8)}),
    "nn.Transformer": transformer,
}
