"""How large each parameter and gradient has been, so that a report can say what grew and when.

A size is whatever bound the screen gives, such as a norm. Only ratios of sizes are used.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import ref

from torch import Tensor

from .._event import number
from .._site.modules import owner_of_parameter
from .screens import bounds

#: The newest samples are all kept. Older ones are thinned out whenever there are too many.
_RECENT, _MAX_SAMPLES, _MAX_TRACKS = 32, 128, 16
#: How many times larger is news: for a parameter, and for a gradient, which is far noisier.
_GROWN, _SPIKE = 10, 1000


class Sample(NamedTuple):
    step: int
    sizes: Sequence[float]
    #: It is the last before a sudden rise or the first after one, and is never thinned out first.
    is_at_a_jump: bool = False


class Track:
    """The sizes of one list of parameters, or of their gradients."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(map(ref, parameters))
        self.samples: list[Sample] = []
        self._total = math.inf

    def add(self, step: int, sizes: Sequence[float]) -> bool:
        samples, total = self.samples, sum(sizes)
        if jumped := total > 4 * self._total:
            samples[-1] = samples[-1]._replace(is_at_a_jump=True)
        samples.append(Sample(step, sizes, jumped))
        self._total = total
        if len(samples) > _MAX_SAMPLES:
            self._thin_out()
        return not jumped

    def _thin_out(self) -> None:
        """Keeps old samples that are evenly spaced, and the last few jumps."""
        old, recent = self.samples[:-_RECENT], self.samples[-_RECENT:]
        gap = 1 + (old[-1].step - old[0].step) // _RECENT
        kept = {(sample.step - old[0].step) // gap: sample for sample in reversed(old)}
        jumps = [sample for sample in old if sample.is_at_a_jump][-_RECENT // 2 :]
        by_step = {sample.step: sample for sample in (*kept.values(), *jumps)}
        self.samples = [*(by_step[step] for step in sorted(by_step)), *recent]


class Rise(NamedTuple):
    parameter: Tensor
    factor: float
    #: The steps between which it happened. They are the same for a jump.
    since: int
    until: int
    of_gradient: bool = False


class History:
    """One optimizer's."""

    def __init__(self) -> None:
        self._tracks: dict[tuple[bool, tuple[int, ...]], Track] = {}

    def add(
        self,
        step: int,
        parameters: Sequence[Tensor],
        sizes: Sequence[float],
        *,
        of_gradients: bool = False,
    ) -> bool:
        """Returns False if the sizes have risen suddenly."""
        key = of_gradients, tuple(map(id, parameters))
        if (track := self._tracks.get(key)) is None:
            if len(self._tracks) >= _MAX_TRACKS:  # which parameters have gradients keeps changing
                del self._tracks[min(self._tracks, key=lambda k: len(self._tracks[k].samples))]
            track = self._tracks[key] = Track(parameters)
        return track.add(step, sizes)

    def rises(self, step: int) -> list[Rise]:
        """At most one for the parameters and one for the gradients. `step` is the present one."""
        found: dict[bool, list[Rise]] = {False: [], True: []}
        for (of_gradients, _), track in self._tracks.items():
            found[of_gradients] += _spikes(track) if of_gradients else _growths(track, step)
        # After one jump, everything jumps. So the earliest one counts, and else the largest growth.
        return [min(each, key=_priority) for each in found.values() if each]


def _priority(rise: Rise) -> tuple[float, float]:
    return rise.since if rise.since == rise.until else math.inf, -rise.factor


def _growths(track: Track, step: int) -> Iterator[Rise]:
    # A bias starts at zero, so growth is measured from no less than the usual size at the start.
    usual = statistics.median(
        [size for size in track.samples[0].sizes if 0 < size < math.inf] or [1.0]
    )
    for position, link in enumerate(track.parameters):
        series = [(each.step, max(each.sizes[position], usual)) for each in track.samples]
        if (parameter := link()) is None:
            continue
        series.append((step, max(bounds([parameter])[0], usual)))
        series = [(when, size) for when, size in series if size < math.inf]
        if (
            not series
            or (factor := series[-1][1] / (least := min(size for _, size in series))) < _GROWN
        ):
            continue
        since = max(when for when, size in series if size <= least * min(factor**0.1, 2))
        jumps = [
            (b, after / before)
            for (a, before), (b, after) in itertools.pairwise(series)
            if b - a <= 1 and a >= since
        ]
        first = next(((when, ratio) for when, ratio in jumps if ratio >= _GROWN), None)
        yield (
            Rise(parameter, first[1], first[0], first[0])
            if first
            else Rise(parameter, factor, since, step)
        )


def _spikes(track: Track) -> Iterator[Rise]:
    """The first recent sample in which the gradients are far larger than they have ever been."""
    totals = [sum(each.sizes) for each in track.samples]
    for index in range(max(5, len(totals) - _RECENT), len(totals)):
        if _SPIKE * (usual := max(totals[:index])) < totals[index] < math.inf and usual:
            step, sizes, _ = track.samples[index]
            if (parameter := track.parameters[sizes.index(max(sizes))]()) is not None:
                yield Rise(parameter, totals[index] / usual, step, step, of_gradient=True)
            return


def told(rises: list[Rise]) -> tuple[str, str]:
    """The report's `history` row, and the advice that follows from it."""
    rises, clauses = sorted(rises, key=_priority), []
    for rise in rises:
        name = (owner_of_parameter(rise.parameter) or ((), "a parameter"))[1]
        what = f"the gradients, {name}'s most," if rise.of_gradient else name
        when = (
            f"at step {rise.since:,}"
            if rise.since == rise.until
            else f"from step {rise.since:,} to step {rise.until:,}"
        )
        verb = "jumped" if rise.since == rise.until else "grew"
        factor = number(float(f"{rise.factor:.2g}"))
        clauses.append(f"{what} {verb} {factor}-fold {when}")
    if (first := rises[0]).since == first.until:
        advice = f"look at the batch and learning rate of step {first.since:,}; clip the gradients"
    else:
        advice = (
            "find what makes it grow, such as weight decay, the learning rate or a missing norm; "
            "a wider dtype would only hide that"
        )
    return "; ".join(clauses), advice
