"""A policy: the settings in force at one place in a program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from .._categories import CATEGORIES, OPT_IN, Action
from .._event import Event
from .._site.site import Site
from .allowlist import Rule


class Writer(Protocol):
    def write(self, text: str, /) -> object: ...


Handler = Callable[[str, Event], object] | Writer


@dataclass(frozen=True, slots=True)
class Policy:
    actions: Mapping[str, Action] = field(
        default_factory=lambda: dict.fromkeys(CATEGORIES, "ignore")
    )
    handler: Handler | None = None
    allow: tuple[Rule, ...] = ()
    deferred: bool = False
    nansafe: bool = False
    #: Graphs keep their calls' operands, so that a backward fault can go into a bundle.
    keep_calls: bool = False
    #: Nested in a checked scope: values are still marked, even if every action is `ignore`.
    enclosed: bool = False

    # Derived once, because every torch call reads them.
    checking: bool = field(init=False)
    intercepting: bool = field(init=False)
    thorough: bool = field(init=False)
    ordinary: bool = field(init=False)
    defers: bool = field(init=False)

    def __post_init__(self) -> None:
        checking = self.enclosed or any(action != "ignore" for action in self.actions.values())
        thorough = any(self.actions[category] != "ignore" for category in OPT_IN)
        special = thorough or self.deferred or self.keep_calls or self.nansafe
        object.__setattr__(self, "checking", checking)
        object.__setattr__(self, "intercepting", checking or self.nansafe)
        object.__setattr__(self, "defers", checking and self.deferred and not thorough)
        object.__setattr__(self, "thorough", thorough)
        object.__setattr__(self, "ordinary", checking and not special)

    def allows(self, category: str, op: str, site: Site) -> bool:
        return any(category in rule.categories and rule.matches(op, site) for rule in self.allow)


@dataclass(frozen=True)
class Change:
    """What one scope does to the policy around it."""

    actions: Mapping[str, Action] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)
    also_allow: tuple[Rule, ...] = ()

    @classmethod
    def to(cls, policy: Policy) -> "Change":
        """The change that turns any policy into this one."""
        names = ("handler", "allow", "deferred", "nansafe", "keep_calls", "enclosed")
        return cls(policy.actions, {name: getattr(policy, name) for name in names})

    def then(self, later: "Change") -> "Change":
        kept = () if "allow" in later.fields else self.also_allow
        return Change(
            {**self.actions, **later.actions},
            {**self.fields, **later.fields},
            kept + later.also_allow,
        )

    def apply(self, policy: Policy, *, enclosed: bool) -> Policy:
        fields = {"allow": policy.allow, "enclosed": enclosed, **self.fields}
        fields["allow"] += self.also_allow
        return replace(policy, actions={**policy.actions, **self.actions}, **fields)
