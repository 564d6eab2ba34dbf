"""Wrong results with no NaN to show for them, and NaNs that do no harm. Model-labelled."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_silent_and_unchanged, events, first_event
from torch import nn, tensor

from torchseterr import NumericalError, errstate

HALF, BF16 = torch.float16, torch.bfloat16


def with_unseen_nan(*shape):
    x = torch.randn(shape)
    x.numpy()[1, 2] = float("nan")
    return x


def load_nan():
    state = nn.Sequential(nn.Embedding(4, 3)).state_dict()
    state["0.weight"].numpy()[1, 2] = float("nan")
    nn.Sequential(nn.Embedding(4, 3)).load_state_dict(state)


def on_meta(make):
    with torch.device("meta"):
        model = make()
    return model.to_empty(device="cpu")


def held(function, *args):
    with errstate(lenient=True):
        return function(*args)


FAULTS = {
    "group_norm": (
        lambda: F.group_norm(torch.randn(2, 4, 50).mul(1e20).to(BF16), 2),
        "over",
        "sum of squares",
    ),
    "instance_norm": (lambda: F.instance_norm(torch.randn(2, 4, 50) * 1e30), "over", None),
    "cosine": (
        lambda: F.cosine_similarity(*[torch.full((2, 900), 3e3, dtype=HALF)] * 2),
        "over",
        "float32",
    ),
    "large rms_norm": (
        lambda: F.rms_norm(torch.full((2000, 1000), 1e25), (1000,)),
        "over",
        "float64",
    ),
    "compared": (lambda: tensor([3, 100], dtype=torch.int8) < 200, "over", "200 does not fit"),
    "equal": (lambda: tensor([156], dtype=torch.uint8).ne(-100), "over", "-100 does not fit"),
    "bound in place": (
        lambda: tensor([3, 250], dtype=torch.uint8).clamp_(min=-9),
        "over",
        "-9 does not fit",
    ),
    "wider out": (
        lambda: torch.mul(
            *[tensor([300], dtype=torch.int16)] * 2, out=torch.zeros(1, dtype=torch.int64)
        ),
        "over",
        "90,000",
    ),
    "overflow compared": (
        lambda: held(lambda x: x.square() > 5, tensor([300.0], dtype=HALF)),
        "over",
        None,
    ),
    "argmin": (lambda: with_unseen_nan(3, 4).argmin(1), "nan", "already held nan"),
    "argmax": (lambda: torch.argmax(with_unseen_nan(3, 4)), "nan", "already held nan"),
    "checkpoint": (load_nan, "nan", "0.weight[1, 2]"),
    "unwritten table": (
        lambda: on_meta(lambda: nn.Sequential(nn.Embedding(9, 4), nn.Tanh())).half()(tensor([1])),
        "invalid",
        "0.weight was allocated at test_quiet_damage.py",
    ),
    "unwritten statistics": (
        lambda: on_meta(lambda: nn.BatchNorm1d(3, affine=False))(torch.randn(2, 3)),
        "invalid",
        "running_mean",
    ),
    "unwritten parameter": (
        lambda: torch.ones(3) @ nn.Parameter(torch.empty(3, 3)),
        "invalid",
        "nothing has written",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_damage_that_leaves_no_nan_is_named(name):
    program, category, words = FAULTS[name]
    if name == "bound in place" and program().tolist() == [3, 250]:
        pytest.skip("this torch does not wrap the bound")
    event = first_event(program)
    assert (event.category, event.filename) == (category, __file__)
    assert words is None or words in event.why


def written(write):
    layer = on_meta(lambda: nn.Linear(4, 4, bias=False))
    write(layer.weight)
    return layer(torch.ones(4))


def by_an_extension(weight):
    with torch._C.DisableTorchFunction():
        weight.data.uniform_()


def solved_and_dropped(x):
    solution = torch.linalg.solve_triangular(
        torch.eye(2).expand(2, 2, 2), (x / x)[..., None], upper=True
    )
    return (solution[..., 0] @ torch.ones(2, 2)).logsumexp(1)[1:].item()


HEALTHY = {
    "large but in range": lambda: F.layer_norm(
        torch.randn(2, 64).mul(3e4).clamp(-6e4, 6e4).half(), (64,)
    ),
    "a number that changes nothing": lambda: tensor([3, 9], dtype=torch.uint8) != -100,
    "the smallest are no NaN": lambda: with_unseen_nan(3, 4).topk(2, largest=False).values,
    "argmax beside a mask": lambda: tensor([-torch.inf, 1.0]).argmax(),
    "written through data": lambda: written(lambda weight: weight.data.zero_()),
    "written through numpy": lambda: written(lambda weight: weight.detach().numpy().fill(0)),
    "written by an extension": lambda: written(by_an_extension),
    "a shape is probed": lambda: (
        nn.Conv2d(1, 2, 3)(torch.empty(1, 1, 9, 9)).exp().exp().log().shape[-1]
    ),
    "a row is solved and dropped": lambda: held(
        solved_and_dropped, tensor([[0.0, 1.0], [1.0, 1.0]])
    ),
    "one of several views is kept": lambda: held(lambda x: (x / x).unbind()[0], tensor([1.0, 0.0])),
    "a maximum is replaced": lambda: held(lambda x: (x / x).amax(1).nan_to_num(), torch.eye(2)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_does_no_harm_is_silent(name):
    assert_silent_and_unchanged(HEALTHY[name])


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.sum().item(),
        lambda y: y.sum(1).argsort(),
        lambda y: torch.ones(3)[y.long()[0] % 3],
        lambda y: nn.Parameter(torch.ones(2, 2)).requires_grad_(False).add_(y),
        lambda y: (y * torch.ones(1, requires_grad=True)).mean().backward(),
        lambda y: nn.Linear(2, 1)(y).shape,
        lambda y: torch.linalg.cholesky(y @ y.T),
        lambda y: torch.distributions.Normal(y, 1.0, validate_args=True),
    ],
    ids=["read", "index", "garbage", "parameter", "backward", "returned", "error", "exception"],
)
def test_a_held_fault_is_due_when_it_is_used(use):
    with (
        errstate(all="raise", lenient=True),
        pytest.raises(NumericalError, match="torch.Tensor.div"),
    ):
        use(torch.eye(2) / torch.eye(2))


def test_a_held_fault_is_due_when_an_exception_ends_its_scope():
    with pytest.raises(NumericalError) as caught, errstate(all="raise", lenient=True):
        ratio = torch.zeros(1) / 0
        if ratio.isnan().any():
            raise ValueError
    assert isinstance(caught.value.__context__, ValueError)


def optimise(dtype, lr):
    weight = nn.Parameter(torch.full((8,), 4.0, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr).step()


def vanish():
    weight = torch.ones(4, dtype=HALF, requires_grad=True)
    (weight * 1e-5).mul(1e-4).add(1).sum().backward()


def under_autocast():
    with torch.autocast("cpu", HALF):
        return F.linear(torch.arange(4096.0)[:, None], torch.ones(1, 1))


LOSSES = {
    "average": (
        lambda: torch.ones(9, dtype=HALF).add_(torch.rand(9).half(), alpha=1e-4),
        "less than half",
    ),
    "new average": (
        lambda: torch.lerp(torch.ones(9, dtype=BF16), torch.zeros(9, dtype=BF16), 1e-3),
        "less than half",
    ),
    "counter": (lambda: torch.full((), 2.0**24).add_(1), "steps of 2"),
    "update": (lambda: optimise(HALF, 1e-4), "less than half"),
    "time step": (lambda: tensor([999]).to(BF16), "turns 999 into"),
    "ids": (lambda: tensor([2**24 + 1]).float(), "16,777,217"),
    "promotion": (lambda: torch.arange(3000) * torch.ones(1, dtype=HALF), "2,049"),
    "autocast": (under_autocast, "2,049"),
    "time stamps": (
        lambda: (1.7e9 + 100 * torch.rand(50, dtype=torch.float64)).float(),
        "steps of 128",
    ),
    "decay rates": (lambda: (0.999 + torch.rand(50) / 2000).to(BF16), "lie between"),
    "zeros": (lambda: torch.full((4,), 1e-9).half(), "1e-09"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_lost_precision_is_named_only_when_asked_for(name):
    program, words = LOSSES[name]
    with events() as found:
        program()
    assert found == []
    event = first_event(program, precision="raise")
    assert (event.category, words in event.why) == ("precision", True), event


def test_a_gradient_that_underflows_whole_is_named():
    with events(all="ignore", precision="call") as found:
        vanish()
    assert [event.phase for event in found] == ["forward", "backward"]


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.ones(9, dtype=BF16).add_(1e-6),
        lambda: torch.ones(9).lerp_(torch.full((9,), 1.0001), 1e-4),
        lambda: tensor([0.0, -10000.0]).to(BF16),
        lambda: (torch.arange(256).to(BF16), torch.randn(99).to(BF16), torch.zeros(9).half()),
        lambda: (optimise(BF16, 0.1), optimise(BF16, 0.0), optimise(torch.float32, 1e-9), 0)[-1],
    ],
    ids=["epsilon", "converged", "mask", "casts", "updates"],
)
def test_ordinary_rounding_is_silent_under_precision(program):
    assert_silent_and_unchanged(program, precision="raise")
