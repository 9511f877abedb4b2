"""Parses `tf.train.Example` records with protobuf alone, as TensorFlow is slow to import."""

from collections.abc import Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from benchharness.datasets.tfds.record_files import Shards
from benchharness.errors import InputError, suggestion

# The same wire format as TensorFlow's schema, in which the entries are a map and the lists a oneof.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes"  field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Ints"   field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes"  number: 1 type: TYPE_MESSAGE type_name: ".Bytes" }
  field { name: "floats" number: 2 type: TYPE_MESSAGE type_name: ".Floats" }
  field { name: "ints"   number: 3 type: TYPE_MESSAGE type_name: ".Ints" } }
message_type { name: "Entry"
  field { name: "key"   number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" } }
message_type { name: "Features"
  field { name: "entries" number: 1 label: 3 type: TYPE_MESSAGE type_name: ".Entry" } }
message_type { name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" } }
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_EXAMPLE = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))


def read_example(shards: Shards, index: int, keys: Sequence[str]) -> list[Sequence[Any]]:
    """For each of `keys`, the flat list of bytes, floats or integers that the record holds."""
    try:
        entries = _EXAMPLE.FromString(shards[index]).features.entries
    except message.DecodeError:
        raise InputError(f"{shards.describe(index)} is not a tf.train.Example.") from None
    features = {entry.key: entry.value for entry in entries}
    try:
        found = [features[key] for key in keys]
    except KeyError as error:
        (key,) = error.args
        hint = suggestion(key, features)
        raise InputError(f"{shards.describe(index)} has no feature {key}.{hint}") from None
    return [feature.bytes.value or feature.ints.value or feature.floats.value for feature in found]


def one_image(values: Sequence[Any], record: str) -> bytes:
    if len(values) != 1 or not isinstance(values[0], bytes):
        raise InputError(f"{record} does not hold one image.")
    return values[0]


def one_label(values: Sequence[Any], classes: range, record: str) -> int:
    is_number = len(values) == 1 and not isinstance(values[0], bytes)
    if not (is_number and classes.start <= values[0] < classes.stop and values[0] % 1 == 0):
        raise InputError(
            f"{record} has the label {list(values)!s:.40}, but needs one label from "
            f"{classes.start} to {classes.stop - 1}."
        )
    return int(values[0])
