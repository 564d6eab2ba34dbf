"""Training runs as people write them, each with a place where one batch can be made to fail.

`python long_runs.py RANK FOLDER` is one of two gloo ranks on loopback, and pickles its outcomes.
"""

import os
import pickle
import sys
import tempfile
import traceback
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from torchseterr import NumericalWarning, errstate, guard, load_bundle

#: A run makes this many updates. The fault is in the first batch of one that is not the first.
UPDATES, STRUCK = 5, 4
FAULTS = ("forward", "backward")


class Probe:
    """Arms the fault and watches the run. No module refers to it, so no replay puts it back."""

    def __init__(self, fault=None, guarded=False, folder="."):
        self.fault, self.guarded, self.folder = fault, guarded, folder
        self.level = torch.tensor(1.0)
        self.calls = 0
        #: For each model that is watched, its parameters before each update and after the last.
        self.models, self.weights = [], []

    def trap(self):
        probe = self

        class Trap(nn.Module):
            def forward(self, x, level=None):
                if not torch.compiler.is_compiling():
                    probe.calls += 1
                return x + (x[:, :1] * 0 + (probe.level if level is None else level)).sqrt()

        return Trap()

    def begin(self, batch, accumulation=1):
        """Called before each batch, which count from 0."""
        is_struck = self.fault and batch == (STRUCK - 1) * accumulation
        self.level = torch.tensor(
            {"forward": -1.0, "backward": 0.0}[self.fault] if is_struck else 1.0
        )
        if batch % accumulation == 0:
            self.note_weights()

    def note_weights(self):
        self.weights.append([bits(list(model.parameters())) for model in self.models])

    def loop(self, step, *state):
        step = guard(*state)(step) if self.guarded else step
        returned = []
        for index, batch in enumerate(batches()):
            self.begin(index)
            returned.append(step(*batch).detach())
        return [returned, [each.state_dict() for each in state]]


def tensors_in(value):
    leaves = torch.utils._pytree.tree_leaves(value)
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def bits(value):
    def spell(leaf):
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        return local(leaf).reshape(-1).view(torch.uint8).numpy().tobytes()

    return list(map(spell, torch.utils._pytree.tree_leaves(value)))


def local(tensor):
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def batches(count=UPDATES):
    generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    x, y = torch.randn(2, 4 * count, 8, generator=generator)
    return DataLoader(TensorDataset(x, y), batch_size=4)


def blocks(count=4):
    """Four of them make about twenty torch calls."""
    return [
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1))
        for _ in range(count)
    ]


def network(probe):
    return nn.Sequential(*blocks(), probe.trap(), *blocks())


def llama(probe, **settings):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=2,
        num_attention_heads=2, pad_token_id=0, attention_dropout=0.1, **settings,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[0].mlp.act_fn = probe.trap()
    return model


def by_hand(probe, model=None):
    model = network(probe) if model is None else model
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    probe.models = [model]

    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss

    return probe.loop(step, model, optimizer, scheduler)


def with_trainer(probe, accumulation=1, lora=False):
    import transformers

    class Trainer(transformers.Trainer):
        batches = 0

        def training_step(self, *args, **kwargs):
            probe.begin(self.batches, accumulation)
            self.batches += 1
            return super().training_step(*args, **kwargs)

    model = llama(probe, use_cache=False)
    if lora:
        import peft

        config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(model, config)
    probe.models = [model]
    rows = torch.randint(1, 50, (2 * accumulation * UPDATES, 6))
    arguments = transformers.TrainingArguments(
        probe.folder, per_device_train_batch_size=2, gradient_accumulation_steps=accumulation,
        num_train_epochs=1, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    data = [{"input_ids": ids, "labels": ids} for ids in rows]
    trainer = Trainer(model, arguments, train_dataset=data)
    assert trainer.train().global_step == UPDATES
    return [model.state_dict(), trainer.optimizer.state_dict()]


def with_lightning(probe):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(probe)

        def training_step(self, batch, index):
            probe.begin(index, accumulation=2)
            return F.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    probe.models = [task := Task()]
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", accumulate_grad_batches=2, gradient_clip_val=1.0,
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(task, batches(2 * UPDATES))
    assert trainer.global_step == UPDATES
    return [task.state_dict(), trainer.optimizers[0].state_dict()]


def with_accelerate(probe):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network(probe)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, data = accelerator.prepare(model, optimizer, batches(2 * UPDATES))
    probe.models = [model]
    for index, (x, y) in enumerate(data):
        probe.begin(index, accumulation=2)
        with accelerator.accumulate(model):
            accelerator.backward(F.mse_loss(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return [model.state_dict(), optimizer.state_dict()]


def with_scaler(probe):
    """The first scale is too large, so the scaler skips an update of its own accord."""
    probe.models = [model := network(probe)]
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-20)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scaler.set_backoff_factor(0.5)
        return loss

    return probe.loop(step, model, optimizer, scaler)


def checkpointed(probe, reentrant):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.body, self.head = nn.Linear(8, 8), network(probe), nn.Linear(8, 8)

        def forward(self, x):
            return self.head(checkpoint(self.body, self.stem(x), use_reentrant=reentrant))

    return by_hand(probe, Net())


def compiled(probe):
    def counting_aot_eager(graph, inputs):
        run = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def counted(*args):
            probe.calls += 1
            return run(*args)

        return counted

    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 8), probe.trap(), *(nn.Tanh() for _ in range(30)))
    return by_hand(probe, torch.compile(model, backend=counting_aot_eager, fullgraph=True))


def generation(probe, cache):
    """A token stands for an update. The fault is in the first layer, so it spoils the cache."""

    def before_the_next_token(ids, scores):
        probe.begin(ids.shape[1] - prompt.shape[1] + 1)
        return scores

    model, prompt = llama(probe).eval(), torch.randint(3, 50, (1, 4))
    output = model.generate(
        prompt, min_new_tokens=UPDATES, max_new_tokens=UPDATES, cache_implementation=cache,
        logits_processor=[before_the_next_token], return_dict_in_generate=True, output_logits=True,
    )  # fmt: skip
    return [
        output.sequences,
        output.logits,
        [(each.keys, each.values) for each in output.past_key_values.layers],
    ]


def gan(probe):
    probe.models = critic, generator = nn.Sequential(*blocks(8), nn.Linear(8, 1)), network(probe)
    optimizers = [torch.optim.Adam(each.parameters()) for each in probe.models]

    def step(real, _):
        fake = generator(torch.randn(4, 8))
        optimizers[0].zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        loss = F.softplus(-critic(fake)).mean()
        loss.backward()
        optimizers[1].step()
        return loss

    return probe.loop(step, critic, generator, *optimizers)


def recurrent(probe):
    """Four calls of one module in one graph, of which only the second has the fault."""

    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.trap, self.body = (
                nn.GRUCell(8, 8),
                probe.trap(),
                nn.Sequential(*blocks(7)),
            )

        def forward(self, x, hidden, level):
            return self.body(self.trap(self.gru(x, hidden), level))

    probe.models = [cell := Cell()]
    optimizer = torch.optim.AdamW(cell.parameters())

    def step(x, y):
        optimizer.zero_grad()
        hidden = torch.zeros(4, 8)
        for time in range(4):
            hidden = cell(x.roll(time, 1), hidden, probe.level if time == 1 else torch.tensor(1.0))
        loss = F.mse_loss(hidden, y)
        loss.backward()
        optimizer.step()
        return loss

    return probe.loop(step, cell, optimizer)


def with_metrics(probe):
    import torchmetrics

    probe.models = [model := network(probe)]
    optimizer = torch.optim.AdamW(model.parameters())
    metrics = [torchmetrics.MeanSquaredError(), torchmetrics.PearsonCorrCoef()]

    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(predicted := model(x), y)
        loss.backward()
        optimizer.step()
        # A metric keeps a NaN for good, and no setting promises to mend that.
        scores.extend(
            each(predicted.detach().nan_to_num().flatten(), y.flatten()) for each in metrics
        )
        return loss

    scores = []
    state = probe.loop(step, model, optimizer)
    return [state, scores, [(each.metric_state, each.update_count) for each in metrics]]


def faulty_metric(probe):
    """Its state is in plain attributes and in a list, and a replay must add to neither."""
    import torchmetrics

    class Distance(torchmetrics.Metric):
        full_state_update = False

        def __init__(self):
            super().__init__()
            self.features = network(probe).eval().requires_grad_(False)
            self.add_state("count", torch.tensor(0), "sum")
            self.add_state("distances", [], "cat")

        def update(self, x, y):
            self.count += len(x)
            self.distances.append((self.features(x) - y).abs().sum(1))

        def compute(self):
            return torch.cat(self.distances).sum() / self.count

    metric, scores = Distance(), []
    for index, batch in enumerate(batches()):
        probe.begin(index)
        scores.append(metric(*batch))
    return [scores, metric.metric_state, metric.update_count]


def ddp(probe):
    return by_hand(probe, nn.parallel.DistributedDataParallel(network(probe)))


def fsdp(probe):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(probe), init_device_mesh("cpu", (2,))
    for part in (model[0], model[-1], model):
        fully_shard(part, mesh=mesh)
    return by_hand(probe, model)


RUNS = {
    "by hand": by_hand,
    "Trainer": with_trainer,
    "Trainer, LoRA": partial(with_trainer, lora=True),
    "Trainer, accumulation": partial(with_trainer, accumulation=2),
    "Lightning": with_lightning,
    "accelerate": with_accelerate,
    "GradScaler": with_scaler,
    "checkpoint": partial(checkpointed, reentrant=False),
    "checkpoint, reentrant": partial(checkpointed, reentrant=True),
    "compiled": compiled,
    "generate": partial(generation, cache=None),
    "generate, static cache": partial(generation, cache="static"),
    "GAN": gan,
    "recurrent cell": recurrent,
    "metrics": with_metrics,
    "faulty metric": faulty_metric,
}
ON_TWO_RANKS = {"DDP": ddp, "FSDP2": fsdp}
SCOPES = {
    "unchecked": lambda folder: nullcontext(),
    "immediate": lambda folder: errstate(all="warn"),
    "deferred": lambda folder: errstate(all="warn", deferred=True),
    "skip": lambda folder: errstate(all="warn", deferred=True, skip=True, bundle=folder),
    "guard": lambda folder: nullcontext(),
}


@dataclass
class Outcome:
    #: The bits of all that the run returned and of the random stream.
    results: list
    weights: list
    is_finite: bool
    calls: int
    events: list
    bundled_events: list

    def updates_not_made(self):
        """For each model."""
        return [
            [number for number in range(1, len(history)) if history[number] == history[number - 1]]
            for history in zip(*self.weights, strict=True)
        ]


def observe(run, mode, fault):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        probe = Probe(fault, guarded=mode == "guard", folder=folder)
        with SCOPES[mode](Path(folder, "faults")):
            results = run(probe)
        bundles = list(map(load_bundle, sorted(Path(folder).glob("faults/*"))))
    probe.note_weights()
    state = tensors_in([model.state_dict() for model in probe.models])
    return Outcome(
        results=bits([results, torch.get_rng_state()]),
        weights=probe.weights,
        is_finite=all(local(each).isfinite().all() for each in state),
        calls=probe.calls,
        events=[each.message.event for each in shown if each.category is NumericalWarning],
        bundled_events=[each.event for each in bundles],
    )


def be_a_rank(rank, folder):
    """Only rank 1 has the faults. A run that raises leaves its traceback for an outcome."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    store = f"file://{folder / 'store'}"
    dist.init_process_group("gloo", store, timedelta(seconds=30), rank=rank, world_size=2)
    outcomes = {}
    for mode in SCOPES:
        for name, run in ON_TWO_RANKS.items():
            for fault in (None,) if mode == "guard" else (None, *FAULTS):
                try:
                    outcomes[name, mode, fault] = vars(observe(run, mode, fault if rank else None))
                except Exception:
                    outcomes[name, mode, fault] = traceback.format_exc()
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    be_a_rank(int(sys.argv[1]), Path(sys.argv[2]))
