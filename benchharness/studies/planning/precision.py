"""`precision`: how many repeats a study needs, from the variance of its first ones alone.

This is Stein's two-stage procedure. Stopping once an interval looks narrow would make it miss more.
"""

import math

from benchharness.analysis.statistics.scaling.study_speedups import scalings_of
from benchharness.results.study_results import Results

MAX_REPEATS = 100


def repeats_needed(first_stage: Results, precision: float) -> int:
    """For the least precise of the speed-ups. One that is extrapolated or missing asks for none."""
    begun, wanted = len(first_stage.manifest.retest_seeds), math.log1p(precision)
    needed = [begun]
    for scaling in scalings_of(first_stage):
        for each in scaling.measurements:
            speedup = each.speedup
            if each.algorithm == scaling.baseline or each.withheld or speedup.extrapolated:
                continue
            # More repeats do not shrink the error of interpolating.
            room = max(wanted - speedup.interpolation_error, wanted / 2)
            needed.append(math.ceil(min(begun * (speedup.margin / room) ** 2, MAX_REPEATS)))
    return max(needed)
