"""Groups the algorithms of a ranking that the tests cannot tell apart."""

from collections.abc import Sequence

from benchharness.analysis.statistics.verdicts import Comparison
from benchharness.plan.manifest import UNDECIDED


def groups_of(names: Sequence[str], comparisons: Sequence[Comparison]) -> dict[str, range]:
    """The longest stretches of the ranking `names` in which no pair has a winner, by letter.

    Empty unless every pair was compared. An algorithm without a verdict is in no group.
    """
    if 2 * len(comparisons) < len(names) * (len(names) - 1):
        return {}
    tested = {frozenset((r.algorithm_a, r.algorithm_b)): r for r in comparisons if not r.withheld}
    judged = set().union(*tested)
    names = [name for name in names if name in judged]  # The others rank last.
    if 2 * len(tested) < len(names) * (len(names) - 1):
        return {}
    stretches: list[range] = []
    for first in range(len(names)):
        end = max(first + 1, stretches[-1].stop if stretches else 0)
        while end < len(names) and all(
            tested[frozenset((name, names[end]))].verdict == UNDECIDED for name in names[first:end]
        ):
            end += 1
        if not stretches or end > stretches[-1].stop:
            stretches.append(range(first, end))
    return {_letter(index): stretch for index, stretch in enumerate(stretches)}


def _letter(index: int) -> str:
    """A to Z, then A2."""
    return chr(ord("A") + index % 26) + (str(index // 26 + 1) if index >= 26 else "")
