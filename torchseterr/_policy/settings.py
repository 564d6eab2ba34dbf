"""A policy: the settings in force at one place in a program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from .._categories import CATEGORIES, OPT_IN, OPTIONS, Action
from .._event import Event
from .._ops.table import Op
from .._site.site import Site
from .allowlist import Rule, allows


class Writer(Protocol):
    def write(self, text: str, /) -> object: ...


Handler = Callable[[str, Event], object] | Writer


#: The action, never set by a user, for a category that only a `guard` is interested in.
KEEP = "keep"


@dataclass(frozen=True, slots=True)
class Policy:
    actions: Mapping[str, Action] = field(
        default_factory=lambda: dict.fromkeys(CATEGORIES, "ignore")
    )
    handler: Handler | None = None
    allow: tuple[Rule, ...] = ()
    deferred: bool = False
    every: int = 100
    skip: bool = False
    lenient: bool = False
    bundle: Path | None = None
    nansafe: bool = False
    #: The categories whose faults a `guard` must hear of, even if their action is `ignore`.
    guarded: frozenset[str] = frozenset()
    #: A `guard` writes bundles, to a folder of its own.
    guard_bundles: bool = False
    #: Is shown each call's op, operands and results, to keep the ranges of a `record`.
    observer: Callable[[Op, list[Tensor], list[Tensor]], None] | None = None
    #: Nested in a checked scope: values are still marked, even if every action is `ignore`.
    enclosed: bool = False

    # Derived once, because every torch call reads them.
    checking: bool = field(init=False)
    intercepting: bool = field(init=False)
    #: `under` or `precision` is on, so finite results need a look too.
    thorough: bool = field(init=False)
    #: A fault comes with its call's operands, for a bundle.
    keeps_calls: bool = field(init=False)
    #: It checks, is not thorough and repairs nothing, so a call can take the mode's short path.
    ordinary: bool = field(init=False)

    def __post_init__(self) -> None:
        acts = any(action != "ignore" for action in self.actions.values())
        checking = acts or self.enclosed or bool(self.guarded or self.observer)
        thorough = any(self.actions[category] != "ignore" for category in OPT_IN)
        keeps_calls = self.guard_bundles or self.bundle is not None
        special = thorough or self.nansafe or self.observer is not None
        object.__setattr__(self, "checking", checking)
        object.__setattr__(self, "intercepting", checking or self.nansafe)
        object.__setattr__(self, "thorough", thorough)
        object.__setattr__(self, "keeps_calls", keeps_calls)
        object.__setattr__(self, "ordinary", checking and not special)

    def action(self, category: str) -> str:
        action = self.actions[category]
        return KEEP if action == "ignore" and category in self.guarded else action

    def allows(self, category: str, op: str, site: Site) -> bool:
        return allows(self.allow, category, op, site)

    def holds_faults_at(self, site: Site) -> bool:
        """Whether a fault there waits to see if it is used, instead of being reported at once."""
        return self.lenient or site.in_library


@dataclass(frozen=True)
class Change:
    """What one scope does to the policy around it."""

    actions: Mapping[str, Action] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)
    also_allow: tuple[Rule, ...] = ()

    @classmethod
    def to(cls, policy: Policy) -> "Change":
        """The change that turns any policy into this one."""
        names = (
            "handler",
            "allow",
            *OPTIONS,
            "nansafe",
            "guarded",
            "guard_bundles",
            "observer",
            "enclosed",
        )
        return cls(policy.actions, {name: getattr(policy, name) for name in names})

    def then(self, later: "Change") -> "Change":
        kept = () if "allow" in later.fields else self.also_allow
        return Change(
            {**self.actions, **later.actions},
            {**self.fields, **later.fields},
            kept + later.also_allow,
        )

    def apply(self, policy: Policy, *, enclosed: bool) -> Policy:
        # What a scope inside a guarded step ignores, the guard ignores too.
        guarded = policy.guarded.difference(c for c, a in self.actions.items() if a == "ignore")
        fields = {"allow": policy.allow, "enclosed": enclosed, "guarded": guarded, **self.fields}
        fields["allow"] += self.also_allow
        return replace(policy, actions={**policy.actions, **self.actions}, **fields)
