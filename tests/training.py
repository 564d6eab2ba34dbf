"""A small training set-up with dropout and batch norm, in which a fault can be planted."""

import torch
from support import random_states
from torch import nn


class Gate(nn.Module):
    def forward(self, x, level):
        return x * (x.abs() * level + level).sqrt()  # level: below 0 fails here, 0 in backward


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.gate, self.head = Gate(), nn.Linear(8, 1)

    def forward(self, batch):
        return self.head(self.gate(self.body(batch["x"]), batch["level"])).mul(batch["gain"]).mean()


def batch(index, fault=None):
    x = torch.randn(6, 4, generator=torch.Generator(torch.get_default_device()).manual_seed(index))
    if fault == "data":
        x[2, 1] = torch.nan
    level = {"forward": -1.0, "backward": 0.0}.get(fault, 1.0)
    return {
        "x": x,
        "level": torch.tensor(level),
        "gain": torch.tensor(1e25 if fault == "optimizer" else 1.0),
    }


class Run:
    def __init__(self, optimizer=torch.optim.AdamW, **options):
        torch.manual_seed(0)
        self.model = self.call = Net()
        self.optimizer = optimizer(self.model.parameters(), lr=0.01, **options)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)
        self.objects = [self.model, self.optimizer, self.scheduler]

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.call(batch)
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return loss

    def state(self):
        groups = [each for each in self.objects if isinstance(each, torch.optim.Optimizer)]
        tensors = [
            self.model.state_dict(),
            [each.state_dict()["state"] for each in groups],
            random_states(),
        ]
        others = [each.state_dict() for each in self.objects[2:] if each not in groups]
        return (
            torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, tensors),
            repr(others),
            self.optimizer.param_groups[0]["lr"],
        )


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert actual[1:] == expected[1:]
