"""A small residual time-delay encoder in plain PyTorch, with SpecAugment.

So small a network waits for the host and not for the GPU. Its layers therefore work on plain matrices, whose
row t * N + n is frame t of utterance n, which takes the fewest operations.
"""

import torch
from torch import nn

FACTOR = 3  # input frames to an output frame
DILATIONS = (1, 1, 1, 2, 3, 3)


def splice(x, width, step):
    """[rows, D] to [rows, width * D]: each row among its neighbours, which are `step` rows apart."""
    reach = width // 2 * step
    return nn.functional.pad(x, (0, 0, reach, reach)).unfold(0, len(x), step).permute(2, 0, 1).flatten(1)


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


class Block(nn.Module):
    def __init__(self, dim, dilation):
        super().__init__()
        self.dilation, self.norm, self.linear = dilation, nn.BatchNorm1d(dim), nn.Linear(3 * dim, dim)

    def forward(self, x, mask, count):
        y = self.linear(splice(self.norm(x) * mask, 3, self.dilation * count)).relu()
        return x + nn.functional.dropout(y, 0.1, self.training)


class Encoder(nn.Module):
    def __init__(self, feature_dim, num_pdfs, dim=192):
        super().__init__()
        self.register_buffer("to_mel", inverse_dct(feature_dim) / 3, persistent=False)  # of about unit size
        self.first, self.norm = nn.Linear(5 * feature_dim, dim), nn.BatchNorm1d(dim)
        self.blocks = nn.ModuleList(Block(dim, dilation) for dilation in DILATIONS)
        self.output, self.xent = nn.Linear(dim, num_pdfs), nn.Linear(dim, num_pdfs)
        for parameter in (*self.output.parameters(), *self.xent.parameters()):
            nn.init.zeros_(parameter)  # so that the first alignments are flat

    def forward(self, features, lengths, masked=False):
        """The chain output and the log-softmax xent output, each [N, ceil(T / FACTOR), pdfs]."""
        x, (count, frames, _) = features @ self.to_mel, features.shape
        if masked:
            x = spec_augment(x)
        if self.training:
            x = x.roll(int(torch.randint(-1, 2, ())), 1)
        mask = (torch.arange(0, frames, FACTOR, device=x.device)[:, None] < lengths).view(-1, 1)
        x = splice(x.transpose(0, 1).flatten(0, 1), 5, count).unflatten(0, (frames, count))
        x = self.first(x[::FACTOR].flatten(0, 1))
        for block in self.blocks:
            x = block(x, mask, count)
        x = self.norm(x)
        outputs = self.output(x), self.xent(x).log_softmax(1)
        return [y.unflatten(0, (-1, count)).transpose(0, 1) for y in outputs]
