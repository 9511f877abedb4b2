"""Simulates studies with a known speed-up, and measures how often the statistics are right.

    python benchmarks/speedup_coverage.py [--studies=500]

Each study has three scales. The baseline runs at budgets 1, 2, 4 and so on, and its rival, 1.4
times as fast, at all but the last. Half of a run's variance comes from its seed, and is shared.
"""

import argparse
import itertools
import math
from collections.abc import Callable

import numpy as np

from benchharness.analysis.statistics.scaling.speedup import Baseline, Losses
from benchharness.analysis.statistics.scaling.trend import trend_of

SPEEDUP = 1.4
EXPONENTS = (0.3, 0.5, 0.7)
"""One for each scale, so that an error of interpolation would look like a trend."""

Law = Callable[[float, float], float]


def power_law(data: float, exponent: float) -> float:
    return 3 + 0.5 * data**-exponent


def two_laws(data: float, exponent: float) -> float:
    """A fast early drop on top of a slow one, which no single power law fits."""
    return 3 + 0.3 * data**-exponent + 0.2 * data**-2


def simulate(
    studies: int, budgets: int, seeds: int, noise: float, law: Law = power_law, fade: float = 1.0
) -> dict[str, float]:
    """The share of intervals that cover, and of trends. `fade` divides the last speed-up."""
    rng = np.random.default_rng([budgets, seeds, round(1e6 * noise)])
    covered, widths, trends = [], [], []
    for _ in range(studies):
        shared = rng.normal(size=seeds)

        def runs(data: float, loss: float, shared: np.ndarray = shared) -> Losses:
            values = loss + noise * (shared + rng.normal(size=seeds)) / math.sqrt(2)
            return Losses(data, dict(enumerate(values)))

        found = {2**power: [] for power in range(budgets - 1)}
        for index, exponent in enumerate(EXPONENTS):
            truth = SPEEDUP / fade ** (index / 2)
            baseline = Baseline([runs(2**i, law(2**i, exponent)) for i in range(budgets)])
            for data, row in found.items():
                row.append(speedup := baseline.speedup_of(runs(data, law(truth * data, exponent))))
                covered.append(speedup.ci_low <= truth <= speedup.ci_high)
                widths.append((speedup.ci_high - speedup.ci_low) / 2)
        trends.append(trend_of(range(len(EXPONENTS)), found).p_value < 0.05)
    shares = {"covered": np.mean(covered), "trend": np.mean(trends)}
    return shares | {"half_width": np.nanmedian(widths)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=500)
    studies = parser.parse_args().studies
    sizes = ((3, 0.002), (3, 0.02), (10, 0.002), (10, 0.02))
    cases = [(power_law, b, *size, 1.0) for b, size in itertools.product((2, 3, 4, 6), sizes)]
    cases += [(two_laws, 5, *size, 1.0) for size in sizes]
    cases += [(power_law, 4, *size, 1.2) for size in sizes]
    print("law,budgets,seeds,noise,fade,covered,trend,half_width")
    for law, budgets, seeds, noise, fade in cases:
        figures = simulate(studies, budgets, seeds, noise, law, fade).values()
        row = (law.__name__, budgets, seeds, noise, fade, *(f"{x:.3f}" for x in figures))
        print(*row, sep=",", flush=True)


if __name__ == "__main__":
    main()
