"""A small residual time-delay encoder in plain PyTorch, with SpecAugment."""

import torch
from torch import nn

FACTOR = 3  # input frames to an output frame
DILATIONS = (1, 1, 1, 2, 3, 3)


def splice(x, width, stride=1, dilation=1):
    """[N, T, D] to [N, ceil(T / stride), width * D]: each frame among its neighbours."""
    frames, reach = x.shape[1], width // 2 * dilation
    padded = nn.functional.pad(x, (0, 0, reach, reach))
    return torch.cat([padded[:, t : t + frames : stride] for t in range(0, 2 * reach + 1, dilation)], 2)


def inverse_dct(dim, lifter=22):
    """The matrix that takes the toolkit's default MFCCs back to log mel energies."""
    order = torch.arange(dim)[:, None]
    basis = nn.functional.normalize(torch.cos(torch.pi / dim * order * (order.T + 0.5)))
    return basis / (1 + lifter / 2 * torch.sin(torch.pi * order / lifter))


def outside_spans(like, size, count, longest):
    """Booleans [N, size], which are false in `count` random spans of each row."""
    start, width = torch.rand(2, len(like), count, 1, device=like.device)
    width = width * longest
    offsets = torch.arange(size, device=like.device) - start * (size - width)
    return ((offsets < 0) | (offsets >= width)).all(1)


def spec_augment(x):
    _, frames, dim = x.shape
    return x * outside_spans(x, dim, 2, 8)[:, None] * outside_spans(x, frames, frames // 60, 12)[..., None]


class BatchNorm(nn.BatchNorm1d):
    """Over the last axis."""

    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


class Block(nn.Module):
    def __init__(self, dim, dilation):
        super().__init__()
        self.dilation, self.norm, self.linear = dilation, BatchNorm(dim), nn.Linear(3 * dim, dim)

    def forward(self, x, mask):
        y = self.linear(splice(self.norm(x) * mask, 3, dilation=self.dilation)).relu()
        return x + nn.functional.dropout(y, 0.1, self.training)


class Encoder(nn.Module):
    def __init__(self, feature_dim, num_pdfs, dim=192):
        super().__init__()
        self.register_buffer("to_mel", inverse_dct(feature_dim) / 3, persistent=False)  # of about unit size
        self.first, self.norm = nn.Linear(5 * feature_dim, dim), BatchNorm(dim)
        self.blocks = nn.ModuleList(Block(dim, dilation) for dilation in DILATIONS)
        self.output, self.xent = nn.Linear(dim, num_pdfs), nn.Linear(dim, num_pdfs)
        for parameter in (*self.output.parameters(), *self.xent.parameters()):
            nn.init.zeros_(parameter)  # so that the first alignments are flat

    def forward(self, features, lengths, masked=False):
        """The chain output and the log-softmax xent output, each [N, ceil(T / FACTOR), pdfs]."""
        x, frames = features @ self.to_mel, features.shape[1]
        if masked:
            x = spec_augment(x)
        if self.training:
            x = x.roll(int(torch.randint(-1, 2, ())), 1)
        mask = (torch.arange(0, frames, FACTOR, device=x.device) < lengths[:, None])[..., None]
        x = self.first(splice(x, 5, stride=FACTOR))
        for block in self.blocks:
            x = block(x, mask)
        x = self.norm(x)
        return self.output(x), self.xent(x).log_softmax(2)
