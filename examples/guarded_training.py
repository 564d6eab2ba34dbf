"""A model that diverges by itself after some hundreds of steps, under `guard`.

It predicts a mean and a variance for data with no noise. The better it fits, the lower it takes
the log-variance, until `exp` leaves float32's range.
"""

import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import torchseterr


class GaussianLoss(nn.Module):
    def forward(self, mean, log_variance, target):
        precision = torch.exp(-log_variance)
        return (log_variance + precision * (mean - target).square()).mean()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(8, 1), nn.ReLU())
        self.log_variance = nn.Linear(8, 1)
        self.loss = GaussianLoss()

    def forward(self, x, target):
        return self.loss(self.mean(x), self.log_variance(x), target)


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)


@torchseterr.guard(model, optimizer, bundle="faults")
def step(x, target):
    optimizer.zero_grad()
    loss = model(x, target)
    loss.backward()
    optimizer.step()
    return loss


try:
    for number in range(1, 5001):
        loss = step(torch.rand(32, 8), torch.zeros(32, 1))
        if number % 100 == 0:
            print(f"step {number}: loss {loss.item():.1f}")
except torchseterr.NumericalError as error:
    print(error)
    bundle = max(Path("faults").glob("fault-*.pt"))
    print(f"\n$ torchseterr replay {bundle}", flush=True)
    subprocess.run([sys.executable, "-m", "torchseterr", "replay", bundle], check=True)
