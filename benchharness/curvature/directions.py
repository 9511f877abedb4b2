"""Curvature and loss along batch gradients, optimizer updates and top eigenvectors."""

import collections
from typing import Any

import numpy as np

from benchharness.curvature.basis import Vector, dot, norm
from benchharness.curvature.config import CurvatureConfig
from benchharness.curvature.landscape import Landscape


def along_directions(
    landscape: Landscape, config: CurvatureConfig, eigenvectors: list[Vector], rate: float
) -> dict[str, Any]:
    """Scalars for each of `num_eval_draws` batches, and arrays with a row per batch."""
    eigenvectors = [landscape.place(vector) for vector in eigenvectors]
    distances = np.linspace(config.lower_thresh, config.upper_thresh, config.num_points)
    scalars, arrays = {}, collections.defaultdict(list)

    def losses_along(direction: Vector) -> list[float]:
        return [landscape.loss(distance * _unit(direction)) for distance in distances.tolist()]

    for draw in range(config.num_eval_draws):
        drawn = {"grad": landscape.batch_gradient(draw), "update": landscape.update(draw, rate)}
        for kind, direction in drawn.items():
            if config.compute_stats:
                curved = landscape.product(config.matrix, direction)
                scalars[f"{kind}{draw}_norm_squared"] = dot(direction, direction)
                scalars[f"{kind}{draw}_overlap"] = dot(direction, landscape.gradient())
                scalars[f"{kind}{draw}_quadratic_form"] = dot(direction, curved)
                arrays[f"{kind}_cosines"].append([dot(_unit(direction), v) for v in eigenvectors])
            if config.compute_interps:
                arrays[f"interp_{kind}"].append(losses_along(direction))
    results: dict[str, Any] = scalars | {name: np.array(rows) for name, rows in arrays.items()}
    if config.compute_interps:
        results["interp_evec"] = np.array([losses_along(vector) for vector in eigenvectors])
        results["interp_distances"] = distances
    return results


def _unit(vector: Vector) -> Vector:
    return vector / (norm(vector) or 1.0)
