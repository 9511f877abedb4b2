"""Images a second of the ImageNet training pipeline, beside a tuned tf.data one.

    python benchmarks/input_pipeline.py DATA_DIR

DATA_DIR has JPEGs in train/SYNSET/ or val/SYNSET/. Both pipelines read those files, take the
Inception crop and resize it bicubically to 224, on all cores. Neither flips nor normalizes, which
is the device's work. Each run has a process of its own, and the runs alternate.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

SIZE = 224
BATCH_SIZE = 64
WARMUP_BATCHES = 6


def ours(data_dir, split):
    import jax

    from benchharness.datasets.core import batch_order
    from benchharness.datasets.core.dataset import Location
    from benchharness.datasets.vision.imagenet import imagenet
    from benchharness.runtime.prefetch import prefetched

    images = imagenet(Location(data_dir)).splits["valid" if split == "val" else split]

    def read(step):
        positions = 0, step * BATCH_SIZE, BATCH_SIZE
        indices = batch_order.training_indices(*positions, len(images))
        return images.read(indices, batch_order.example_seeds(*positions))

    return prefetched(read, jax.device_put, range(10**9))


def tf_data(data_dir, split):
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    files = sorted(map(str, (data_dir / split).glob("*/*.JPEG")))

    def load(file, label):
        content = tf.io.read_file(file)
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(content),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1.0),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(content, tf.concat([begin[:2], size[:2]], 0), channels=3)
        return tf.image.resize(image, (SIZE, SIZE), "bicubic"), label

    dataset = tf.data.Dataset.from_tensor_slices((files, range(len(files))))
    dataset = dataset.shuffle(len(files)).repeat()
    dataset = dataset.map(load, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
    return iter(dataset.batch(BATCH_SIZE, drop_remainder=True).prefetch(tf.data.AUTOTUNE))


PIPELINES = {"benchharness": ours, "tf.data": tf_data}


def measure(name, data_dir, seconds):
    batches = PIPELINES[name](data_dir, "train" if (data_dir / "train").is_dir() else "val")
    for _ in range(WARMUP_BATCHES):
        next(batches)
    process, megabytes = psutil.Process(), []
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        next(batches)
        megabytes.append(process.memory_info().rss // 2**20)
    half = len(megabytes) // 2
    return {
        "images_per_sec": round(len(megabytes) * BATCH_SIZE / elapsed),
        "peak_mb_by_half": [max(megabytes[: half or 1]), max(megabytes[half:])],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=PIPELINES, help="Measure one pipeline, in this process.")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure(args.only, args.data_dir, args.seconds)))
        return
    rates = {name: [] for name in PIPELINES}
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2", "NO_GCE_CHECK": "true"}
    for name in [*PIPELINES] * args.rounds:
        command = [sys.executable, *sys.argv, f"--only={name}"]
        result = json.loads(subprocess.check_output(command, env=environment))
        rates[name].append(result["images_per_sec"])
        print(f"{name:<13}{result}", flush=True)
    own, baseline = map(statistics.median, rates.values())
    print(f"ratio of medians: {own / baseline:.2f}")


if __name__ == "__main__":
    main()
