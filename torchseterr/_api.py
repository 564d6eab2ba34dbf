"""The interface that mirrors numpy's."""

import os
from typing import Any, TypedDict, cast

from typing_extensions import Never, Unpack

from ._backward.passes import join_running_pass
from ._bundle.file import bundle_folder
from ._categories import SWITCHES, Action, expand
from ._install.lifetime import report_held, synchronise, synchronise_default
from ._install.scoped import Scoped
from ._policy import scopes
from ._policy.allowlist import Entries, as_entries, compile_rules
from ._policy.settings import Change, Handler


class Actions(TypedDict):
    divide: Action
    over: Action
    under: Action
    invalid: Action
    nan: Action
    inf: Action
    sparse: Action
    precision: Action


class Settings(TypedDict, total=False):
    all: Action | None
    divide: Action | None
    over: Action | None
    under: Action | None
    invalid: Action | None
    nan: Action | None
    inf: Action | None
    sparse: Action | None
    precision: Action | None
    call: Handler | None
    allow: Entries | None
    deferred: bool
    every: int
    skip: bool
    bundle: str | os.PathLike[str] | None
    lenient: bool


def seterr(
    all: Action | None = None,
    divide: Action | None = None,
    over: Action | None = None,
    under: Action | None = None,
    invalid: Action | None = None,
    *,
    nan: Action | None = None,
    inf: Action | None = None,
    sparse: Action | None = None,
    precision: Action | None = None,
    **unknown: Never,
) -> Actions:
    """Set what each category of fault does in this thread or task. Returns the old settings.

    `nan` also sets `invalid`; `inf` also sets `divide` and `over`. `all` leaves out `under` and
    `precision`, unless it is "ignore".

    >>> old = seterr(all="raise")
    >>> torch.tensor([32000], dtype=torch.int16) * 3  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    torchseterr.NumericalError: overflow encountered in torch.Tensor.mul...
    >>> seterr(**old)["over"]
    'raise'
    """
    keywords = {"all": all, "divide": divide, "over": over, "under": under, "invalid": invalid}
    keywords |= {"nan": nan, "inf": inf, "sparse": sparse, "precision": precision}
    old = geterr()
    _amend(Change(expand({**keywords, **unknown})))
    return old


def geterr() -> Actions:
    """The action of each of the eight categories.

    >>> with errstate(inf="warn"):
    ...     geterr()["divide"], geterr()["nan"]
    ('warn', 'ignore')
    """
    join_running_pass()
    synchronise()  # a thread that is older than the default takes it up here
    return cast(Actions, dict(scopes.current().actions))


def seterrcall(handler: Handler | None) -> Handler | None:
    """Set the function for "call", or the object with a `write` for "log". Returns the old one.

    >>> with errstate(divide="call"):
    ...     old = seterrcall(lambda kind, event: print(kind, "in", event.op))
    ...     _ = torch.log(torch.zeros(1))
    divide by zero in torch.log
    """
    old = geterrcall()
    _amend(_change({"call": handler}))
    return old


def geterrcall() -> Handler | None:
    """The handler that `seterrcall` or `errstate(call=...)` has set."""
    return scopes.current().handler


def seterrallow(entries: Entries | None) -> Entries:
    """Replace the allowlist. Returns the old one.

    >>> with errstate(all="raise"):
    ...     old = seterrallow({torch.log: "divide"})
    ...     torch.zeros(1).log()
    tensor([-inf])
    """
    old = geterrallow()
    _amend(Change(fields={"allow": compile_rules(entries)}))
    return old


def geterrallow() -> Entries:
    """The allowlist: a list, or a mapping to categories if an entry allows only some."""
    return as_entries(scopes.current().allow)


def set_default(**settings: Unpack[Settings]) -> None:
    """Set the policy that every thread starts with, this one included.

    The keywords are those of `errstate`, but `allow` replaces the default allowlist.
    """
    change = _change(settings)
    if "allow" in settings:
        change = Change(change.actions, {**change.fields, "allow": change.also_allow})
    was_checking = scopes.current().checking
    scopes.amend_default(change)
    synchronise_default()
    if was_checking and not scopes.current().checking:
        report_held()


class errstate(Scoped):
    """Context manager and decorator: the settings hold inside it, and `allow` adds to the list.

    The keywords are those of `seterr`, and `call`, `allow` and `deferred`.

    >>> with errstate(nan="raise"):
    ...     torch.zeros(1) / 0  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    torchseterr.NumericalError: invalid value encountered in torch.Tensor.div...
    """

    __module__ = "torchseterr"

    def __init__(self, **settings: Unpack[Settings]) -> None:
        super().__init__(_change(settings))


class nansafe(Scoped):
    """Context manager and decorator: in derivatives of elementwise ops, zero times anything is 0.

    >>> x = torch.tensor([0.0, 4.0], requires_grad=True)
    >>> with nansafe():
    ...     torch.where(x > 0, x.sqrt(), x).sum().backward()
    >>> x.grad
    tensor([1.0000, 0.2500])
    """

    __module__ = "torchseterr"

    def __init__(self) -> None:
        super().__init__(Change(fields={"nansafe": True}))


def _change(settings: Any) -> Change:
    keywords, fields = dict(settings), {}
    if "call" in keywords:
        handler = fields["handler"] = keywords.pop("call")
        if not (handler is None or callable(handler) or callable(getattr(handler, "write", None))):
            raise TypeError(f"a handler must be callable or have a write method, not {handler!r}")
    for name in SWITCHES:
        if name in keywords and not isinstance(fields.setdefault(name, keywords.pop(name)), bool):
            raise TypeError(f"{name} must be True or False, not {fields[name]!r}")
    if "every" in keywords:
        every = fields["every"] = keywords.pop("every")
        if type(every) is not int or every < 1:
            raise ValueError(f"every must be a positive integer, not {every!r}")
    if "bundle" in keywords:
        bundle = keywords.pop("bundle")
        fields["bundle"] = None if bundle is None else bundle_folder(bundle)
    rules = compile_rules(keywords.pop("allow", None))
    return Change(expand(keywords), fields, rules)


def _amend(change: Change) -> None:
    join_running_pass()
    was_checking = scopes.current().checking
    scopes.amend(change)
    synchronise()
    if was_checking and not scopes.current().checking:
        report_held()
