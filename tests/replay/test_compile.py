import pytest
import torch
from support import assert_identical, events, first_event, is_here
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from torchseterr import NumericalError, errstate


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()  # here


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.layers = nn.ModuleList([nn.Identity(), nn.Sequential(Root())])
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1))

    def forward(self, x):
        logits = self.head(self.layers[1](x * self.scale))
        return logits.masked_fill(
            torch.eye(4, dtype=torch.bool), -torch.inf
        ), logits.square().mean()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def train(call, model, batch):
    model.zero_grad()
    logits, loss = call(batch)
    loss.backward()
    return logits, loss, [p.grad for p in model.parameters()], model.head[0].running_mean.clone()


def spoiled(value):
    batch = torch.rand(4, 4) + 1
    batch[1, 2] = value
    return batch


@pytest.fixture(params=["eager", "aot_eager", "inductor"])
def backend(request):
    if request.param == "inductor" and request.config.getoption("device") == "simulated":
        pytest.skip("Inductor cannot write kernels for the simulated device")
    return request.param


def test_it_stays_compiled_with_the_same_results(backend, device):
    def run():
        torch.manual_seed(0)
        model, counter = Model(), CompileCounterWithBackend(backend)
        compiled = torch.compile(model, backend=counter, fullgraph=True)
        return (
            [train(compiled, model, spoiled(1)) for _ in range(3)],
            counter.frame_count,
            counter.op_count,
        )

    assert_identical(errstate(all="raise")(run)(), run())


@pytest.mark.parametrize("deferred", [False, True])
def test_a_fault_is_named_as_in_eager_mode(backend, deferred, device):
    model = Model()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for value, phase in ((0.0, "backward"), (-1.0, "forward"), (torch.nan, "forward")):
        eager = first_event(lambda v=value: train(model, model, spoiled(v)))
        model.head[0].reset_running_stats()
        with events(deferred=deferred) as found:
            train(compiled, model, spoiled(value))
        model.head[0].reset_running_stats()
        assert eager.phase == phase
        assert [(e.category, e.op, e.location, e.module, e.phase) for e in found] == [
            (eager.category, eager.op, eager.location, eager.module, phase)
        ]


def test_a_model_that_was_compiled_before_checking_began(device):
    model = Model()
    compiled = torch.compile(lambda x: model(x), backend="aot_eager")
    compiled(spoiled(1))
    assert first_event(lambda: compiled(spoiled(-1))).module == "layers.1.0"
    assert (
        first_event(lambda: compiled(spoiled(-1)), all="raise", allow=["head"]).module
        == "layers.1.0"
    )
    model.head[0].reset_running_stats()
    with errstate(all="raise", allow=[Root]):
        compiled(spoiled(-1))[1] + 1


def test_blocks_that_share_compiled_code_keep_their_own_paths(device):
    model = nn.Sequential(Root(), nn.Hardtanh(-2, -1), Root())
    model[0].compile(backend="aot_eager"), model[2].compile(backend="aot_eager")
    assert first_event(lambda: model(torch.ones(1))).module == "2"


def test_code_between_graphs_is_checked(device):
    @torch.compiler.disable
    def eager_part(x):
        return x.log()  # here

    compiled = torch.compile(lambda x: eager_part(x * 0) + 1, backend="aot_eager")
    assert is_here(first_event(lambda: compiled(torch.ones(1))))


def test_a_log_of_zero_is_not_taken_for_a_mask(device):
    compiled = torch.compile(lambda x: x.log(), backend="aot_eager")
    with errstate(all="raise"):
        for _ in range(2):
            with pytest.raises(
                NumericalError, match="divide by zero encountered in torch.Tensor.log"
            ):
                compiled(torch.tensor([0.0, 1.0]))


def test_a_fault_that_eager_mode_does_not_have_is_the_graphs_own(device):
    def miscompile(graph, inputs):
        return lambda *args: [output / 0 for output in graph(*args)]

    event = first_event(lambda: torch.compile(lambda x: x + 1, backend=miscompile)(torch.ones(1)))
    assert event.op == "torch.compile"
    assert "eagerly does not" in event.why


def test_a_checkpoint_inside_the_graph(device):
    root = Root()
    compiled = torch.compile(
        lambda x: torch.utils.checkpoint.checkpoint(root, x * 2, use_reentrant=False).sum(),
        backend="aot_eager",
        fullgraph=True,
    )
    assert is_here(first_event(lambda: compiled(torch.zeros(1, requires_grad=True)).backward()))


def test_a_compiled_optimizer_and_attention_are_unchanged(device):
    def run():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
        optimizer, x = torch.optim.Adam(layer.parameters()), torch.rand(2, 3, 4)
        layer(x).square().sum().backward()
        torch.compile(optimizer.step, backend="aot_eager")()
        with torch.no_grad():
            return torch.compile(layer, backend="aot_eager", fullgraph=True)(x)

    assert_identical(errstate(all="raise")(run)(), run())
