"""The smallest MLP and attention that `quantize_model` fuses."""

import torch
from torch import nn


class MLP(nn.Module):
    def __init__(self, activation=nn.SiLU):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)
        self.act, self.factor = activation(), None
        with torch.no_grad():
            self.up.weight *= 10  # so that the two global scales differ

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    is_causal = True

    def __init__(self, bias=True):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(64, n, bias) for n in (64, 24, 24))
        with torch.no_grad():
            self.k_proj.weight *= 10

    def forward(self, x, other=None):
        other = x if other is None else other
        return torch.cat((self.q_proj(x), self.k_proj(other), self.v_proj(other)), -1)
