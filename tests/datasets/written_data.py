"""Writes small datasets in their real formats, with TensorFlow's and TFDS's own writers."""

import gzip
import io
import shutil
import struct
from unittest import mock

import numpy as np
from PIL import Image

from benchharness import registry
from benchharness.datasets.core.dataset import Location


def load(name, data_dir, **hparams):
    return registry.datasets.get(name)(Location(data_dir), **hparams)


def read_all(split, seed=None):
    indices = np.arange(len(split))
    seeds = None if seed is None else np.stack([np.full(len(split), seed), indices], axis=1)
    return split.read(indices, seeds)


def photograph(seed, width=56, height=40):
    """Smooth, so that JPEG keeps it nearly as it is."""
    corners = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def encode(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx_folder(folder, train, test, gzipped=False):
    for split, (images, labels) in {"train": train, "t10k": test}.items():
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            content = gzip.compress(idx_bytes(array), 1) if gzipped else idx_bytes(array)
            suffix = ".gz" if gzipped else ""
            write(folder / f"{split}-{name}-ubyte{suffix}", content)
    return folder


def as_train_and_val(sample, folder):
    """The real sample has only `val`."""
    for split in ("train", "val"):
        shutil.copytree(sample / "imagenet_sample" / "val", folder / split)
    return folder


def offline_tfds():
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    return tfds


def prepare_from_catalog(name, data_dir, splits, **options):
    """Runs the catalog's own builder, on `splits` of examples in place of its download."""
    builder = offline_tfds().builder_cls(name)(data_dir=data_dir, **options)
    generators = {split: enumerate(examples) for split, examples in splits.items()}
    with mock.patch.object(type(builder), "_split_generators", lambda self, dl_manager: generators):
        builder.download_and_prepare()
    return data_dir


def prepare_own(data_dir, features, splits, version="1.0.0", config=None, **options):
    """A TFDS dataset named `own`."""
    tfds = offline_tfds()
    with tfds.core.registered.skip_registration():

        class Own(tfds.core.GeneratorBasedBuilder):
            name = "own"
            VERSION = tfds.core.Version(version)

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self, features=tfds.features.FeaturesDict(features)
                )

            def _split_generators(self, dl_manager):
                return {split: enumerate(examples) for split, examples in splits.items()}

            def _generate_examples(self):
                raise NotImplementedError

    config = config and tfds.core.BuilderConfig(name=config)
    Own(data_dir=data_dir, config=config, **options).download_and_prepare()
    return data_dir


def write_tfrecord(path, records):
    import tensorflow as tf

    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            writer.write(record)
    return path


def write_classic_shards(folder, split, examples, num_shards=2):
    """`examples` are (a file's content, the label as stored)."""
    import tensorflow as tf

    records = []
    for content, label in examples:
        example = tf.train.Example()
        example.features.feature["image/encoded"].bytes_list.value.append(content)
        example.features.feature["image/class/label"].int64_list.value.append(label)
        example.features.feature["image/object/bbox/xmin"].float_list.value.append(0.5)
        records.append(example.SerializeToString())
    for shard in range(num_shards):
        path = folder / f"{split}-{shard:05}-of-{num_shards:05}"
        write_tfrecord(path, records[shard::num_shards])
    return folder
