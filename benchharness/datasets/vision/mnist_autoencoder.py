"""MNIST with each image as its own target."""

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS
from benchharness.datasets.core.splits import Batch
from benchharness.datasets.images.arrays import scale_pixels
from benchharness.datasets.vision.mnist import mnist
from benchharness.registry import datasets

SPEC = DataSpec(input_shape=(28, 28, 1), output_shape=(784,), target_kind="binary")
KNOWN_SPECS["mnist_autoencoder"] = lambda: SPEC


@datasets.register(
    "mnist_autoencoder",
    suggests={"loss": "sigmoid_binary_cross_entropy", "metrics": "binary_autoencoder_metrics"},
)
def mnist_autoencoder(location: Location) -> Dataset:
    """The splits of `mnist`. Targets are the 784 pixels, from 0 to 1."""
    return Dataset(SPEC, mnist(location).splits, _pixels_as_targets)


def _pixels_as_targets(batch: Batch) -> Batch:
    images = scale_pixels(batch)["inputs"]
    return batch | {"inputs": images, "targets": images.reshape(len(images), -1)}
