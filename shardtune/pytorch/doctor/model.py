"""A tiny language model with a padding mask, and its batches."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional

from opgraph.ops.losses import IGNORED

_WORDS, _HEAD_SIZE = 256, 16
_ROWS_PER_DEVICE, _LENGTH_PER_DEVICE = 2, 16


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(width, 1e-5), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        normal = self.first_norm(x)
        q, k, v = (
            each(normal).unflatten(2, (-1, _HEAD_SIZE)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, visible)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second_norm(x))))


class TinyModel(nn.Module):
    """It has two heads for each device, and the same weights in every process."""

    def __init__(self, devices: int) -> None:
        super().__init__()
        width = 2 * devices * _HEAD_SIZE
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.embedding = nn.Embedding(_WORDS, width)
            self.layers = nn.ModuleList(_Block(width) for _ in range(2))
            self.head = nn.Linear(width, _WORDS, bias=False)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device)
        visible = (positions <= positions[:, None]) & mask[:, None, None, :]
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x, visible)
        return functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def batch_of(devices: int, seed: int) -> dict[str, torch.Tensor]:
    """The rows of all ranks."""
    rows, length = _ROWS_PER_DEVICE * devices, _LENGTH_PER_DEVICE * devices
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(_WORDS, (2, rows, length), generator=generator)
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
    return {"ids": ids, "mask": mask, "labels": labels.masked_fill(~mask, IGNORED)}
