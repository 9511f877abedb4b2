"""Takes the measurements of a `CurvatureConfig` at one training state."""

import collections
import dataclasses
import functools
import math
import warnings
from typing import Any

import jax
import numpy as np

from benchharness.curvature.basis import Vector, fits_on_device, norm, on_host
from benchharness.curvature.batches import FixedBatches
from benchharness.curvature.config import CurvatureConfig
from benchharness.curvature.directions import along_directions
from benchharness.curvature.iteration import NotFiniteError, Operator, Spectrum, iterate
from benchharness.curvature.landscape import Landscape
from benchharness.errors import InputError
from benchharness.params.paths import by_path
from benchharness.runtime import devices
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import TrainState

Results = dict[str, Any]
"""Python floats, which become columns, and NumPy arrays."""


class CurvatureEvaluator:
    """Call it with a state. The constructor checks the config against the trial."""

    def __init__(self, setup: TrialSetup, config: CurvatureConfig) -> None:
        self._setup, self._config = in_float32(setup), config
        workload = self._setup.workload
        self._layout = workload.layout
        devices.check_batch_size(workload.training.batch_size)
        self._batches = FixedBatches(workload, setup.options, config.num_batches, config.rng_key)
        self._sizes = {path: w.size for path, w in by_path(workload.abstract_model.params).items()}
        size = sum(self._sizes.values())
        [shard_size] = self._layout.of_shape((size,)).shard_shape((size,))
        num_vectors = min(config.num_lanczos_steps, size) + min(config.num_eigens, size)
        fits_on_device(num_vectors, size, shard_size=shard_size)  # Raises if it fits nowhere.
        if config.precondition:
            _check_has_preconditioner(setup)
        if (bridge := setup.config.optimizer.component.bridge) and (
            config.compute_stats or config.compute_interps
        ):
            raise InputError(
                "compute_stats and compute_interps need the optimizer's update, which one written "
                f"for {bridge} cannot give without changing its state. Turn them off."
            )
        if config.eval_gradient_covariance and len(self._batches) < 2:
            raise InputError("eval_gradient_covariance needs at least two different batches.")

    def __call__(self, state: TrainState) -> Results:
        results: Results = {}
        try:
            self._measure(state, results)
        except NotFiniteError:
            message = f"the curvature at step {int(state.step)} is not finite: cells stay empty."
            warnings.warn(message)
        return results

    def _measure(self, state: TrainState, results: Results) -> None:
        config, landscape = self._config, Landscape(self._setup, self._batches, state)
        matrix = functools.partial(landscape.product, config.matrix)
        eigenvectors: list[Vector] = []
        if config.eval_hessian:
            with_directions = config.compute_stats or config.compute_interps
            count = config.num_eigens if with_directions else 1
            spectrum, eigenvectors = self._lanczos(matrix, self._probe(0), count)
            results |= self._extremes(spectrum, eigenvectors[0])
            results |= self._density(spectrum, matrix, landscape.size)
        if config.eval_hess_grad_overlap:
            gradient = landscape.gradient()
            results["tridiag_hess_grad_overlap"] = (
                self._lanczos(matrix, gradient)[0].tridiag if norm(gradient) else np.zeros((0, 0))
            )
        if config.eval_gradient_covariance:
            spectrum, _ = self._lanczos(landscape.covariance_product, self._probe(0))
            results |= {"max_eig_cov": _largest(spectrum), "tridiag_cov": spectrum.tridiag}
        if config.block_hessian:
            results |= self._blocks(matrix)
        if config.precondition and int(state.step) == 0:  # No step has had a preconditioner yet.
            results |= {"max_eig_precond": math.nan, "tridiag_precond": np.zeros((0, 0))}
        elif config.precondition:
            root = landscape.precondition
            spectrum, _ = self._lanczos(lambda v: root(matrix(root(v))), self._probe(0))
            results |= {"max_eig_precond": _largest(spectrum), "tridiag_precond": spectrum.tridiag}
        if config.compute_stats or config.compute_interps:
            results |= along_directions(landscape, config, eigenvectors, self._learning_rate(state))

    def _extremes(self, spectrum: Spectrum, top_vector: Vector) -> Results:
        values, count = spectrum.eigenvalues, self._config.num_eigens
        starts = np.cumsum([0, *self._sizes.values()])[:-1]
        return {
            "max_eig_hess": _largest(spectrum),
            "min_eig_hess": float(values[0]),
            "max_eig_hess_ratio": _ratio(values[-1], values[-2:][0]),
            "pos_neg_ratio": _ratio(values[0], values[-1]),
            "max_eig_hess_residual": float(spectrum.residuals[-1]),
            "tridiag_hess": spectrum.tridiag,
            "top_eigs_hess": values[::-1][:count],
            "bottom_eigs_hess": values[:count],
            "max_evec_decomp": np.add.reduceat(on_host(top_vector).astype(float) ** 2, starts),
            "param_paths": np.array(list(self._sizes)),
        }

    def _density(self, first: Spectrum, matrix: Operator, size: int) -> Results:
        """Stochastic Lanczos quadrature. The first moment of each probe estimates the trace."""
        count = self._config.num_probes
        spectra = [first, *(self._lanczos(matrix, self._probe(i))[0] for i in range(1, count))]
        traces = np.array([size * spectrum.tridiag[0, 0] for spectrum in spectra])
        error = {"trace_hess_stderr": float(traces.std(ddof=1) / count**0.5)} if count > 1 else {}
        return {
            "trace_hess": float(traces.mean()),
            **error,
            "density_nodes": np.concatenate([spectrum.eigenvalues for spectrum in spectra]),
            "density_weights": np.concatenate([spectrum.weights for spectrum in spectra]) / count,
        }

    def _blocks(self, matrix: Operator) -> Results:
        """The top eigenvalue of each layer's diagonal block. With masks, one program serves all."""
        layers = collections.defaultdict(set)
        for path in self._sizes:
            layers[path.rpartition("/")[0] or path].add(path)
        results = {}
        for layer, paths in layers.items():
            inside = [path in paths for path in self._sizes]
            mask = self._layout.place(
                np.repeat(np.array(inside, np.float32), list(self._sizes.values()))
            )
            block = functools.partial(_masked, matrix, mask)
            spectrum, _ = self._lanczos(block, mask * self._probe(0))
            results[f"max_eig_block{layer}"] = _largest(spectrum)
        return results

    def _lanczos(
        self, operator: Operator, start: Vector, num_vectors: int = 0
    ) -> tuple[Spectrum, list[Vector]]:
        if not math.isfinite(norm(start)):
            raise NotFiniteError
        config = self._config
        return iterate(operator, start, config.num_lanczos_steps, config.tolerance, num_vectors)

    def _probe(self, number: int) -> jax.Array:
        """Gaussian: random signs can miss an eigenvector of a small, symmetric model altogether."""
        rng = np.random.default_rng([self._config.rng_key, number])
        return self._layout.place(rng.standard_normal(sum(self._sizes.values()), np.float32))

    def _learning_rate(self, state: TrainState) -> float:
        """The learning rate of the last update, or at step 0 of the first."""
        if math.isfinite(rate := float(state.tally.learning_rate)):
            return rate
        return self._setup.rates.block(0)[0]


def scalars_of(results: Results) -> dict[str, float]:
    return {key: value for key, value in results.items() if isinstance(value, float)}


def in_float32(setup: TrialSetup) -> TrialSetup:
    """In 16 bits, rounding makes the products nonlinear, and Lanczos would report the noise."""
    config = setup.config.with_training(model_dtype="float32", matmul_precision="default")
    return dataclasses.replace(setup, config=config)


def _check_has_preconditioner(setup: TrialSetup) -> None:
    if setup.step_spec.build_optimizer(setup.floats, 1.0).precondition is None:
        raise InputError(
            f"precondition is on, but the optimizer {setup.config.optimizer.name} offers no "
            "preconditioner. Turn it off to measure the plain sharpness."
        )


def _masked(matrix: Operator, mask: Vector, vector: Vector) -> Vector:
    return mask * matrix(vector)


def _largest(spectrum: Spectrum) -> float:
    return float(spectrum.eigenvalues[-1])


def _ratio(numerator: float, denominator: float) -> float:
    """Never NaN: a spectrum of one point, even 0, has the ratio 1."""
    if numerator == denominator:
        return 1.0
    return float(numerator / denominator) if denominator else math.copysign(math.inf, numerator)
