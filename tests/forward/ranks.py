"""Run as one of two gloo ranks on loopback: `python ranks.py RANK STORE`. Prints JSON."""

import json
import os
import sys
import warnings
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.parallel import DistributedDataParallel

import torchseterr

RANK = int(sys.argv[1])


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(4), nn.Softplus(), Root(), nn.Linear(4, 2))


def stepper(model, fault):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(spoil):
        inner = getattr(model, "module", model)
        change = {"forward": -1.0, "backward": 0.0}[fault] if spoil and RANK == 1 else 1.0
        with inner[1].register_forward_hook(lambda module, args, output: output * change):
            optimizer.zero_grad()
            model(torch.arange(8.0).view(2, 4) ** (RANK + 1)).square().mean().backward()
            optimizer.step()

    return step, optimizer


def weights(model):
    return [
        (p.to_local() if isinstance(p, DTensor) else p).detach().tolist()
        for p in model.parameters()
    ]


def train(wrap, fault):
    model = wrap(network())
    step, _ = stepper(model, fault)
    for index in range(3):
        step(bool(fault) and index == 1)
    return weights(model)


def local(fault):
    return torch.tensor([[-1.0 if fault and RANK == 1 else 4.0]])


def sharded(fault):
    return (DTensor.from_local(local(fault), MESH, [Shard(0)]).sqrt().full_tensor() + 1).tolist()


def partial_sum(fault):
    return DTensor.from_local(local(fault).sqrt(), MESH, [Partial()]).exp().to_local().tolist()


def all_reduce(fault, asynchronous=False):
    x = local(fault).sqrt()
    work = dist.all_reduce(x, async_op=asynchronous)
    if work:
        work.wait()
    return (x + 1).tolist()


def all_gather(fault):
    parts = [torch.empty(1, 1), torch.empty(1, 1)]
    dist.all_gather(parts, local(fault).sqrt())
    return torch.cat(parts).sum().tolist()


PROGRAMS = {
    "ddp forward": lambda fault: train(DistributedDataParallel, fault and "forward"),
    "ddp backward": lambda fault: train(DistributedDataParallel, fault and "backward"),
    "fsdp forward": lambda fault: train(lambda m: fully_shard(m, mesh=MESH), fault and "forward"),
    "fsdp backward": lambda fault: train(lambda m: fully_shard(m, mesh=MESH), fault and "backward"),
    "dtensor": sharded,
    "partial": partial_sum,
    "all_reduce": all_reduce,
    "async": lambda fault: all_reduce(fault, True),
    "all_gather": all_gather,
    "functional": lambda fault: (
        functional.all_reduce(local(fault).sqrt(), "sum", MESH) + 1
    ).tolist(),
}


def observe(program, fault, checked):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        before = dist.group.WORLD._get_sequence_number_for_group()
        with torchseterr.errstate(all="warn") if checked else nullcontext():
            result = program(fault)
    events = [each.message.event for each in shown if each.category is torchseterr.NumericalWarning]
    return {
        "result": repr(result),
        "collectives": dist.group.WORLD._get_sequence_number_for_group() - before,
        "events": [
            {"op": e.op, "phase": e.phase, "rank": e.rank, "why": e.why, "module": e.module}
            for e in events
        ],
    }


def guarded(fault):
    """Skips a batch that is bad on one rank, or never sees one."""
    model = DistributedDataParallel(network())
    step, optimizer = stepper(model, fault)
    step = torchseterr.guard(model, optimizer, on_fault="skip")(step)
    for spoil in (False, True, False) if fault else (False, False):
        step(spoil)
    return weights(model)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=RANK, world_size=2)
    MESH = init_device_mesh("cpu", (2,))
    observed = {
        name: [
            observe(program, fault, checked) for fault in (False, True) for checked in (False, True)
        ]
        for name, program in PROGRAMS.items()
    }
    observed["guard"] = [observe(guarded, fault, False) for fault in (False, "forward", "backward")]
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(observed))
