"""The models of `orchestrate compile --demo`: real architectures, small, in plain torch. demo.toml lists the jobs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .example import Example


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, None, None, :])
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Encoder(nn.Module):
    """A pre-norm transformer that turns token ids into one embedding for each sentence."""

    def __init__(self, vocabulary: int = 1000, length: int = 128, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(length, width) * 0.02)
        self.layers = nn.ModuleList(EncoderLayer(width, heads=4) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x: Tensor = self.tokens(ids) + self.positions[: ids.shape[1]]
        for layer in self.layers:
            x = layer(x, mask)
        x = self.norm(x) * mask[..., None]
        return torch.div(x.sum(1), mask.sum(1, keepdim=True))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_conv(inputs, outputs, 3, stride), nn.ReLU(), _conv(outputs, outputs, 3, 1))
        self.shortcut = nn.Identity() if (inputs, stride) == (outputs, 1) else _conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class Classifier(nn.Module):
    """A linear layer that returns its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(10, 10)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(self.linear(x), target)


def encoder(batch: int = 1, seq: int = 32) -> Example:
    ids = torch.randint(1000, (batch, seq))
    return Example(Encoder().eval(), (ids,), {"mask": torch.ones_like(ids, dtype=torch.bool)})


def convnet(batch: int = 1) -> Example:
    """A small ResNet for 32x32 images."""
    stem = (_conv(3, 16, 3, 1), nn.ReLU())
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    model = nn.Sequential(*stem, ResidualBlock(16, 16, 1), ResidualBlock(16, 32, 2), *head)
    return Example(model.eval(), (torch.randn(batch, 3, 32, 32),))


def classifier(rows: int = 100) -> Example:
    """`rows` covers all the iterations of one call."""
    model = Classifier()
    batch = (torch.randn(rows, 10), torch.randint(10, (rows,)))
    return Example(model, batch, optimizer=torch.optim.SGD(model.parameters(), lr=0.01))


def _conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))
