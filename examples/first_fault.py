"""A small model whose gradients turn NaN. Needs no download."""

from collections import OrderedDict

import torch
from torch import nn

import torchseterr


class Spread(nn.Module):
    def forward(self, x):
        variance = (x - x.mean(1, keepdim=True)).square().mean(1)
        return variance.sqrt()


torch.manual_seed(0)
model = nn.Sequential()
model.encoder = nn.Sequential(OrderedDict(project=nn.Linear(4, 8, bias=False), spread=Spread()))
batch = torch.randn(3, 4)
batch[1] = 0  # a row of padding

try:
    with torchseterr.errstate(all="raise"):
        model(batch).mean().backward()
except torchseterr.NumericalError as error:
    print(error)
