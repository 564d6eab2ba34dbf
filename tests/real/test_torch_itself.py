"""Every optimizer and distribution that torch has."""

import inspect

import pytest
import torch
from support import assert_silent_and_unchanged, first_event
from torch import distributions as D
from torch import nn

OPTIMIZERS = [
    (cls, options)
    for cls in vars(torch.optim).values()
    if isinstance(cls, type)
    and issubclass(cls, torch.optim.Optimizer)
    and cls is not torch.optim.Optimizer
    for options in ({}, {"foreach": True}, {"fused": True}, {"line_search_fn": "strong_wolfe"})
    if options.keys() <= inspect.signature(cls).parameters.keys()
]
each_optimizer = pytest.mark.parametrize(
    ("cls", "options"), OPTIMIZERS, ids=[f"{c.__name__}{list(o)}" for c, o in OPTIMIZERS]
)


def train(cls, options, spoil=False):
    table = nn.Embedding(6, 4, sparse=cls is torch.optim.SparseAdam)
    optimizer = cls(table.parameters(), lr=0.1, **options)

    def closure():
        optimizer.zero_grad()
        loss = table(torch.tensor([0, 2])).square().sum()
        loss.backward()
        if spoil:
            grad = table.weight.grad
            (grad._values() if grad.is_sparse else grad)[0, 0] = torch.nan
        return loss

    return [optimizer.step(closure) for _ in range(6)], table.weight


@each_optimizer
def test_an_optimizer_is_silent(cls, options):
    assert_silent_and_unchanged(lambda: train(cls, options))


@each_optimizer
def test_an_optimizer_reports_a_bad_gradient(cls, options):
    event = first_event(lambda: train(cls, options, spoil=True))
    assert (event.category, event.phase, event.filename) == ("nan", "optimizer", __file__)


def arguments(cls):
    """A value for each parameter, from its constraint."""
    special = {
        D.Uniform: {"low": torch.zeros(3), "high": torch.ones(3)},
        D.Binomial: {"total_count": 5, "probs": torch.tensor([0.0, 0.5, 1.0])},
        D.Multinomial: {"total_count": 5, "logits": torch.tensor([0.0, 1.0, -torch.inf])},
        D.NegativeBinomial: {"total_count": 5.0, "probs": torch.rand(3)},
        D.Wishart: {"df": torch.tensor(5.0), "covariance_matrix": torch.eye(3)},
        D.LKJCholesky: {"dim": 3},
        D.MultivariateNormal: {"loc": torch.zeros(3), "covariance_matrix": torch.eye(3)},
        D.LowRankMultivariateNormal: {
            "loc": torch.zeros(3),
            "cov_factor": torch.rand(3, 1),
            "cov_diag": torch.ones(3),
        },
        D.Independent: {
            "base_distribution": D.Normal(torch.zeros(3), 1),
            "reinterpreted_batch_ndims": 1,
        },
        D.TransformedDistribution: {
            "base_distribution": D.Normal(0, 1),
            "transforms": [D.TanhTransform()],
        },
        D.MixtureSameFamily: {
            "mixture_distribution": D.Categorical(torch.tensor([1.0, 0.0])),
            "component_distribution": D.Normal(torch.zeros(2), 1),
        },
        D.ContinuousBernoulli: {"probs": torch.tensor([0.2, 0.5, 0.9])},
        D.Bernoulli: {"probs": torch.tensor([0.0, 0.5, 1.0])},
        D.Categorical: {"probs": torch.tensor([0.0, 0.5, 0.5])},
        D.FisherSnedecor: {"df1": torch.tensor(3.0), "df2": torch.tensor(5.0)},
    }
    if cls in special:
        return special[cls]
    names = inspect.signature(cls).parameters.keys() - {"validate_args", "logits"}
    return {
        name: torch.tensor(0.7)
        if name == "temperature"
        else (
            torch.rand(3) * 0.8 + 0.1
            if name in ("probs", "concentration")
            else torch.rand(3) * 6 + 0.5
        ).requires_grad_()
        for name in sorted(names)
    }


DISTRIBUTIONS = [
    cls
    for cls in vars(D).values()
    if isinstance(cls, type)
    and issubclass(cls, D.Distribution)
    and cls not in (D.Distribution, D.ExponentialFamily)
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cls", DISTRIBUTIONS, ids=lambda cls: cls.__name__)
def test_a_distribution_is_silent(cls):
    def program():
        distribution = cls(**arguments(cls))
        sample = (
            distribution.rsample((4,)) if distribution.has_rsample else distribution.sample((4,))
        )
        results = [sample, distribution.log_prob(sample)]
        if results[1].requires_grad:
            results[1].sum().backward()
        for extra in (
            "entropy",
            "mean",
            "variance",
            lambda: D.kl_divergence(distribution, distribution),
        ):
            try:
                value = getattr(distribution, extra) if isinstance(extra, str) else extra
                results.append(value() if callable(value) else value)
            except NotImplementedError:
                continue
        return results

    assert_silent_and_unchanged(program)
