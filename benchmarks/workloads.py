"""The workloads. Each builder returns a `Workload`, whose `step` is what gets timed."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
import transformers
from torch import nn

transformers.logging.set_verbosity_error()


@dataclass
class Workload:
    model: nn.Module
    step: Callable[[], object]
    optimizer: torch.optim.Optimizer | None = None
    #: What a guarded step is given, and so has to keep.
    batch: tuple = ()


class Net(nn.Module):
    """A model from its parts and a function that uses them."""

    def __init__(self, parts, forward):
        super().__init__()
        self.parts, self.forward = parts, forward


def learner(parts, loss):
    model = Net(parts, loss)
    return training(model, model)


def training(model, loss, autocast=None, batch=()):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    device = next(model.parameters()).device.type

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, autocast) if autocast else torch.enable_grad():
            value = loss()
        value.backward()
        optimizer.step()
        return value

    return Workload(model, step, optimizer, batch)


def classifier(model, x, classes, autocast=None):
    y = torch.randint(classes, (len(x),), device=x.device)
    return training(model, lambda: F.cross_entropy(model(x), y), autocast, (x, y))


def mlp(width=128, depth=2, batch=32, autocast=None):
    sizes = [64] + [width] * depth
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.ReLU())]
    return classifier(
        nn.Sequential(*layers, nn.Linear(width, 10)), torch.randn(batch, 64), 10, autocast
    )


def gpt(
    layers=4,
    width=256,
    vocabulary=4096,
    tokens=(4, 128),
    device="cpu",
    autocast=None,
    compiled=False,
):
    config = transformers.GPT2Config(
        n_layer=layers, n_embd=width, n_head=width // 64, vocab_size=vocabulary, use_cache=False
    )
    model = transformers.GPT2LMHeadModel(config).to(device).train()
    call = torch.compile(model) if compiled else model
    ids = torch.randint(vocabulary, tokens, device=device)
    return training(model, lambda: call(ids, labels=ids).loss, autocast, (ids,))


def resnet(depth=18, images=(8, 3, 64, 64), device="cpu", autocast=None):
    basic = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(num_labels=1000, **(basic if depth == 18 else {}))
    model = transformers.ResNetForImageClassification(config).to(device).train()
    x, y = torch.randn(images, device=device), torch.randint(1000, images[:1], device=device)
    return training(model, lambda: model(x, labels=y).loss, autocast, (x, y))


def decode(layers=4):
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=256,
        intermediate_size=688,
        num_attention_heads=4,
        vocab_size=4096,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    prompt = torch.randint(4096, (1, 8))
    return Workload(
        model, lambda: model.generate(prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False)
    )


def vit():
    config = transformers.ViTConfig(
        hidden_size=192,
        num_hidden_layers=4,
        num_attention_heads=3,
        intermediate_size=768,
        image_size=64,
        patch_size=8,
    )
    model = transformers.ViTForImageClassification(config).train()
    x, y = torch.randn(8, 3, 64, 64), torch.randint(2, (8,))
    return training(model, lambda: model(x, labels=y).loss)


def lstm():
    model = nn.ModuleList([nn.Embedding(2000, 256), nn.LSTM(256, 256, 2), nn.Linear(256, 2000)])
    ids = torch.randint(2000, (64, 16))

    def loss():
        logits = model[2](model[1](model[0](ids))[0])
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())

    return learner(model, loss)


def graph_network(nodes=4000, edges=20_000):
    model = nn.ModuleList(nn.Linear(128, 128) for _ in range(4))
    x, (source, target) = torch.randn(nodes, 128), torch.randint(nodes, (2, edges))

    def loss():
        hidden = x
        for layer in model:
            messages = torch.zeros_like(hidden).index_add_(0, target, hidden[source])
            hidden = F.relu(layer(hidden + messages / 5))
        return hidden.square().mean()

    return learner(model, loss)


def recommender():
    tables = nn.ModuleList(nn.Embedding(20_000, 32) for _ in range(12))
    head = nn.Sequential(nn.Linear(12 * 32, 256), nn.ReLU(), nn.Linear(256, 1))
    ids, clicked = torch.randint(20_000, (12, 1024)), torch.rand(1024, 1).round()

    def loss():
        features = torch.cat([table(row) for table, row in zip(tables, ids, strict=True)], 1)
        return F.binary_cross_entropy_with_logits(head(features), clicked)

    return learner(nn.ModuleList([tables, head]), loss)


def masked_attention():
    model = nn.ModuleList(nn.Linear(256, 3 * 256) for _ in range(4))
    x, mask = torch.randn(4, 256, 256), torch.full((256, 256), -torch.inf).triu(1)

    def loss():
        hidden = x
        for layer in model:
            q, k, v = layer(hidden).view(4, 256, 3, 4, 64).permute(2, 0, 3, 1, 4)
            weights = (q @ k.mT / 8 + mask).softmax(-1)
            hidden = hidden + (weights @ v).transpose(1, 2).flatten(2)
        return hidden.square().mean()

    return learner(model, loss)


def integers(size=200_000, dtype=torch.int64):
    x = torch.randint(1, 100, (size,), dtype=dtype)
    return Workload(nn.Identity(), lambda: ((x * 2 + 1 - x).cumsum(0) // 3).sum())


def complex_filter():
    model = nn.ParameterList([nn.Parameter(torch.randn(64, 513, dtype=torch.cfloat))])
    x = torch.randn(32, 64, 1024)
    return training(model, lambda: torch.fft.irfft(torch.fft.rfft(x) * model[0]).square().mean())


def sparse_product():
    adjacency = (torch.rand(4000, 4000) < 0.005).float().to_sparse_csr()
    model, x = nn.Linear(128, 128), torch.randn(4000, 128)
    return training(model, lambda: (adjacency @ model(adjacency @ x).relu()).square().mean())


def faulting():
    """A NaN in every batch, which goes on to fill the model."""
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(512, 512), nn.GELU())))
    x = torch.randn(256, 512)
    x[0, 0] = torch.nan
    return training(model, lambda: model(x).square().mean())
