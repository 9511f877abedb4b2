import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchharness.datasets.tfds import record_files
from benchharness.datasets.tfds.record_files import ArrayRecordShards, TFRecordShards
from benchharness.datasets.tfds.tf_example import read_example
from benchharness.errors import InputError
from tests.datasets.written_data import write, write_tfrecord

pytestmark = pytest.mark.slow

RECORDS = [np.random.default_rng(n).bytes(n * 7 % 50) for n in range(30)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_array_record(path, records):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1")
    for record in records:
        writer.write(record)
    writer.close()
    return path


@pytest.mark.parametrize(
    ("writer", "reader"),
    [(write_tfrecord, TFRecordShards), (write_array_record, ArrayRecordShards)],
)
def test_threads_read_any_record_across_shards(tmp_path, monkeypatch, writer, reader):
    monkeypatch.setattr(record_files, "_OPEN_READERS", 2)
    parts = [RECORDS[:11], [], RECORDS[11:12], RECORDS[12:]]
    shards = reader([writer(tmp_path / str(n), part) for n, part in enumerate(parts)])
    indices = np.random.default_rng(0).integers(30, size=300).tolist()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(shards.__getitem__, indices)) == [RECORDS[i] for i in indices]
    assert list(shards) == RECORDS


def test_a_file_is_scanned_once_until_it_changes(tmp_path, monkeypatch):
    path = write_tfrecord(tmp_path / "shard", RECORDS)
    TFRecordShards([path])
    with monkeypatch.context() as patch:
        patch.delattr(record_files, "_scan")
        assert list(TFRecordShards([path])) == RECORDS
    os.utime(write_tfrecord(path, RECORDS[::-1]), (0, 0))
    assert list(TFRecordShards([path])) == RECORDS[::-1]


def test_a_damaged_or_unwritable_cache_does_no_harm(tmp_path, cache, monkeypatch):
    path = write_tfrecord(tmp_path / "shard", RECORDS)
    TFRecordShards([path])
    (cached,) = (file for file in cache.rglob("*") if file.is_file())
    shifted = cached.read_bytes()[:8] + b"\x11" + cached.read_bytes()[9:]
    for content in (cached.read_bytes()[:-8], b"", b"x" * 43, shifted):
        cached.write_bytes(content)
        assert list(TFRecordShards([path])) == RECORDS
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert list(TFRecordShards([path])) == RECORDS


def test_any_flipped_byte_or_cut_in_a_record_names_the_file(tmp_path):
    good = write_tfrecord(tmp_path / "good", [b"first", b"second"]).read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 0x80]) + good[i + 1 :] for i in range(len(good))]
    cut = [good[:length] for length in range(22, len(good))]
    for number, content in enumerate(flipped + cut):
        with pytest.raises(InputError, match=f"bad{number}"):
            list(TFRecordShards([write(tmp_path / f"bad{number}", content)]))


def test_a_foreign_file_is_no_array_record(tmp_path):
    with pytest.raises(InputError, match="notes"):
        ArrayRecordShards([write(tmp_path / "notes", b"text" * 100)])


def test_examples_parse_as_tensorflow_wrote_them(tmp_path):
    import tensorflow as tf

    example = tf.train.Example()
    example.features.feature["bytes"].bytes_list.value.extend([b"\xff", b""])
    example.features.feature["ints"].int64_list.value.extend([-1, 2**40])
    example.features.feature["floats"].float_list.value.append(0.25)
    example.features.feature["empty"].int64_list.SetInParent()
    records = [example.SerializeToString(), b"\xff\xff"]
    shards = TFRecordShards([write_tfrecord(tmp_path / "shard", records)])
    values = read_example(shards, 0, ("ints", "floats", "bytes", "empty"))
    assert list(map(list, values)) == [[-1, 2**40], [0.25], [b"\xff", b""], []]
    with pytest.raises(InputError, match=r"no feature int\. Did you mean ints"):
        read_example(shards, 0, ("int",))
    with pytest.raises(InputError, match=r"record 1 of .* is not a tf\.train\.Example"):
        read_example(shards, 1, ("ints",))
