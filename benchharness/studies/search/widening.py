"""`widen`: moves the end of a range outward while the best point lies at it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from benchharness.plan.dimension import Dimension
from benchharness.plan.spaces import as_hparam

_NEAR_THE_END = 0.25
_AS_FAR_OUT = 0.1
"""In widths of the range: a worse point this little further out says nothing against widening."""
_WIDE_GAP = 6
_MAX_PERCENT = 90.0


def further_end(
    dimension: Dimension, values: Sequence[Any], best: Any, allows: Callable[[Any], bool]
) -> float | None:
    """Where the range should now end, if `best` is at the edge of the `values` that were tried.

    Args:
        allows: Whether the hparam may take a value.
    """
    if not dimension.widen:
        return None
    whole = dimension.covering(values)
    at, tried = whole.position(best), [whole.position(value) for value in values]
    if at > 1 - _NEAR_THE_END and max(tried) < at + _AS_FAR_OUT:
        direction = 1
    elif at < _NEAR_THE_END and min(tried) > at - _AS_FAR_OUT:
        direction = -1
    else:
        return None
    # Half the width, so a range that is far off grows quickly; and for a rate, a decade at least.
    reach = 0.5
    if whole.scaling == "log" and not whole.is_percent:
        reach = max(reach, 1 / math.log10(whole.at(1) / whole.at(0)))
    for share in (1, 0.5, 0.25, 0.125):
        end = _within_sense(whole, at + direction * reach * share)
        if direction * (whole.position(end) - 0.5) < 0.5 + 1e-3:
            return None
        if allows(as_hparam(whole, end)):
            return end
    return None


def rate_to_probe(rates: Sequence[float], best: float, has_ceiling: bool) -> float | None:
    """A higher learning rate to try with the best point's other hparams, if one may be better.

    Args:
        rates: Those tried so far.
        has_ceiling: Whether one of them has proved too high.
    """
    above = [rate for rate in rates if rate > best]
    if not has_ceiling:
        rate = 10 * max(rates)
    # The best rate is often just short of one that fails, where a smooth model does not look.
    elif above and min(above) > _WIDE_GAP * best:
        rate = math.sqrt(best * min(above))
    else:
        return None
    return float(f"{min(rate, 1e30):.3g}")


def _within_sense(dimension: Dimension, position: float) -> float:
    """Users' hparams often declare no bounds, so a range also keeps its sign, and stays finite."""
    if dimension.scaling == "one_minus_log":
        end = 1 - float(f"{1 - dimension.at(min(position, dimension.position(1 - 1e-6))):.3g}")
    elif dimension.scaling == "log":
        lowest, highest = dimension.position(1e-30), dimension.position(1e30)
        end = float(f"{dimension.at(min(max(position, lowest), highest)):.3g}")
    else:
        end = float(f"{dimension.at(position):.12g}")
    if dimension.is_percent:
        return min(max(end, 0.01), _MAX_PERCENT)
    if dimension.at(1) < 1e-12:
        return min(end, 0.0)
    return max(end, 0.0) if dimension.at(0) > -1e-12 else end
