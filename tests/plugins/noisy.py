"""Components that use every source of randomness and state that a resume must reproduce."""

import flax.linen as nn
import jax
import numpy as np

import benchharness as bh


class NoisyNet(nn.Module):
    num_outputs: int
    convolve: bool
    dropout_rate: float

    @nn.compact
    def __call__(self, x, train):
        if self.convolve:
            x = nn.Conv(4, (3, 3), use_bias=False)(x)
        x = nn.Dense(16, use_bias=False)(x.reshape(len(x), -1))
        x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(x))
        return nn.Dense(self.num_outputs)(nn.Dropout(self.dropout_rate)(x, not train))


@bh.registry.models.register("noisy_net")
def noisy_net(data, *, convolve: bool = False, dropout_rate: float = 0.2):
    return NoisyNet(data.num_outputs, convolve, dropout_rate)


def examples():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 250).astype(np.int32)
    images = rng.normal(size=(3, 6, 6, 1))[labels] + 2 * rng.normal(size=(250, 6, 6, 1))
    return images.astype(np.float32), labels


@bh.registry.datasets.register("noisy_arrays")
def noisy_arrays(location, *, noise: float = 0.3):
    def jitter(batch, key):
        inputs = batch["inputs"]
        return batch | {"inputs": inputs + noise * jax.random.normal(key, inputs.shape)}

    return bh.Dataset.from_arrays(examples(), augment=jitter)


@bh.registry.datasets.register("noisy_stream")
def noisy_stream(location, *, noise: float = 0.3):
    def jitter(record, rng):
        image, label = record
        if rng is not None:
            image = image + noise * rng.standard_normal(image.shape, np.float32)
        return image, label

    source = list(zip(*examples(), strict=True))
    return bh.Dataset.from_source(source, num_classes=3, transform=jitter)


@bh.registry.datasets.register("file_arrays")
def file_arrays(location):
    with np.load(location.data_dir) as stored:
        return bh.Dataset.from_arrays((stored["inputs"], stored["targets"]))


@bh.registry.callbacks.register("scripted")
def scripted(trial, *, values: tuple[float | None, ...], every: int = 1):
    """Reports `values` one after the other, and nothing for a None."""

    def measure(snapshot):
        value = values[snapshot.global_step // every - 1]
        return {} if value is None else {"value": value}

    return measure
