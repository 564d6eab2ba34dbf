"""The interface that mirrors numpy's."""

import inspect
import os
from collections.abc import Mapping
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
    """Set what is done about each category of fault, in this thread or task.

    An action is one of these. `None` leaves a category as it is.

    - "ignore": do nothing. Every category starts so.
    - "warn": issue a `NumericalWarning`.
    - "raise": raise a `NumericalError`.
    - "print": print the report to standard error.
    - "call": call the function that `seterrcall` has set.
    - "log": write the report to the object that `seterrcall` has set, or to a logger.
    - "debug": print the report, and stop in the debugger with `event` and `operands`.

    Parameters
    ----------
    all : action, optional
        The action for every category but `under` and `precision`. "ignore" covers those too.
    divide : action, optional
        An exact infinity from finite operands, as in `1 / 0` or `log(0)`.
    over : action, optional
        A result too large for its dtype: infinite, wrapped around or out of range.
    under : action, optional
        A result that is zero or subnormal because the true one is too small.
    invalid : action, optional
        A new NaN, as in `0 / 0` or `sqrt(-1)`.
    nan, inf : action, optional
        Arithmetic on a NaN or an infinity that came from data. `nan` also sets `invalid`, and
        `inf` also sets `divide` and `over`.
    sparse : action, optional
        A sparse tensor that is built with broken invariants.
    precision : action, optional
        A finite result that its dtype has made wrong, such as an update that rounds away.

    Returns
    -------
    dict
        The old actions. `seterr(**old)` puts them back.

    See Also
    --------
    errstate : the same for one block, with more settings.
    geterr, set_default

    Examples
    --------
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
    """Get the action of each category of fault.

    Returns
    -------
    dict
        It has the keys divide, over, under, invalid, nan, inf, sparse and precision.

    See Also
    --------
    seterr : which explains the categories and the actions.

    Examples
    --------
    >>> with errstate(inf="warn"):
    ...     geterr()["divide"], geterr()["nan"]
    ('warn', 'ignore')
    """
    join_running_pass()
    synchronise()  # a thread that is older than the default takes it up here
    return cast(Actions, dict(scopes.current().actions))


def seterrcall(handler: Handler | None) -> Handler | None:
    """Set the handler for the actions "call" and "log".

    Parameters
    ----------
    handler : callable, object with a `write` method, or None
        "call" runs `handler(kind, event)`, where `kind` is a phrase such as "overflow" and `event`
        is the `Event`. "log" runs `handler.write(report)`. Its own torch calls are not checked.

    Returns
    -------
    The old handler.

    See Also
    --------
    geterrcall, seterr

    Examples
    --------
    >>> with errstate(divide="call"):
    ...     old = seterrcall(lambda kind, event: print(kind, "in", event.op))
    ...     _ = torch.log(torch.zeros(1))
    divide by zero in torch.log
    """
    old = geterrcall()
    _amend(_change({"call": handler}))
    return old


def geterrcall() -> Handler | None:
    """Get the handler that `seterrcall` or `errstate(call=...)` has set, or `None`.

    Examples
    --------
    >>> with errstate(call=print):
    ...     geterrcall()
    <built-in function print>
    """
    return scopes.current().handler


def seterrallow(entries: Entries | None) -> Entries:
    """Replace the allowlist: the places whose faults are intended, and are not reported.

    Parameters
    ----------
    entries : list, mapping from entries to categories, or None
        An entry is a torch function or its name, a module or its class, a glob over module paths,
        "file.py:line", "in file.py:function", a package, the text of a report's `accept` row, or
        "@file" for the entries in a file. Text can end in its categories, as in "log [divide]".

    Returns
    -------
    The old entries.

    See Also
    --------
    errstate : whose `allow` adds to the list for one block.
    geterrallow

    Examples
    --------
    >>> with errstate(all="raise"):
    ...     old = seterrallow({torch.log: "divide"})
    ...     torch.zeros(1).log()
    tensor([-inf])
    """
    old = geterrallow()
    _amend(Change(fields={"allow": compile_rules(entries)}))
    return old


def geterrallow() -> Entries:
    """Get the allowlist: a list, or a mapping to categories if an entry allows only some.

    Examples
    --------
    >>> with errstate(allow=["log [divide]"]):
    ...     geterrallow()
    {'log': ('divide',)}
    """
    return as_entries(scopes.current().allow)


def set_default(**settings: Unpack[Settings]) -> None:
    """Set the policy that every thread starts with, this one included, as `TORCHSETERR` does.

    Parameters
    ----------
    **settings
        The keywords of `errstate`, except that `allow` replaces the default allowlist.

    See Also
    --------
    seterr : which is for one thread or task.

    Examples
    --------
    >>> set_default(all="warn", deferred=True, skip=True)
    >>> set_default(all="ignore", deferred=False, skip=False)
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
    """Context manager and decorator: the settings hold inside it.

    Parameters
    ----------
    all, divide, over, under, invalid, nan, inf, sparse, precision : action, optional
        "ignore", "warn", "raise", "print", "call", "log" or "debug", as `seterr` explains.
    call : callable or object with a `write` method, optional
        The handler, as for `seterrcall`.
    allow : list or mapping, optional
        Entries to add to the allowlist, as for `seterrallow`.
    deferred : bool
        Check a model's call as one call, and run it again to find the birth after a fault. This is
        cheap enough to leave on, but misses a fault that ends finite inside the model.
    every : int
        Under `deferred`, the first call and each Nth after it are checked in full. Default: 100.
    skip : bool
        Withhold the update after a fault that reaches a loss, a gradient or a buffer.
    bundle : str or path, optional
        A folder that gets a file for each step with a fault. `load_bundle` reads it.
    lenient : bool
        Forgive a fault that your own code discards, as is done for libraries.

    See Also
    --------
    seterr, set_default, guard, record

    Examples
    --------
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

    It cures the NaN that backward makes in a branch which `where` did not choose. It changes only
    elements that would have been NaN for that reason, and it checks nothing by itself.

    Examples
    --------
    >>> x = torch.tensor([0.0, 4.0], requires_grad=True)
    >>> with nansafe():
    ...     torch.where(x > 0, x.sqrt(), x).sum().backward()
    >>> x.grad
    tensor([1.0000, 0.2500])
    """

    __module__ = "torchseterr"

    def __init__(self) -> None:
        super().__init__(Change(fields={"nansafe": True}))


def _change(settings: Mapping[str, Any]) -> Change:
    # `None` leaves a setting as it is, except that it takes away a handler or a folder.
    keywords = {k: v for k, v in settings.items() if v is not None or k not in (*SWITCHES, "every")}
    fields: dict[str, object] = {}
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


def _show_keywords(function: Any, *names: str) -> None:
    """Gives `help` a short signature with every keyword. Type checkers read the annotations."""
    old = inspect.signature(function).parameters.values()
    kept = [
        each.replace(annotation=each.empty) for each in old if each.kind is not each.VAR_KEYWORD
    ]
    more = [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None) for n in names]
    function.__signature__ = inspect.Signature(kept + more)


_show_keywords(errstate.__init__, *Settings.__annotations__)
_show_keywords(set_default, *Settings.__annotations__)
for _function in (seterr, geterr, seterrcall, geterrcall, seterrallow, geterrallow):
    _show_keywords(_function)
