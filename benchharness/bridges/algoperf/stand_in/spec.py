"""Stands in for `algoperf.spec`, which imports PyTorch."""

import dataclasses
import enum
from typing import Any

LossType = enum.Enum(
    "LossType",
    "SOFTMAX_CROSS_ENTROPY SIGMOID_CROSS_ENTROPY MEAN_SQUARED_ERROR CTC_LOSS MEAN_ABSOLUTE_ERROR",
    start=0,
)
ForwardPassMode = enum.Enum("ForwardPassMode", "TRAIN EVAL", start=0)
ParameterType = enum.Enum(
    "ParameterType",
    "WEIGHT BIAS CONV_WEIGHT BATCH_NORM_SCALE BATCH_NORM_BIAS LAYER_NORM_SCALE LAYER_NORM_BIAS "
    "EMBEDDING ATTENTION_Q ATTENTION_K ATTENTION_V ATTENTION_OUT ATTENTION_QKV ATTENTION_KV "
    "ATTENTION_BIAS",
    start=0,
)


@dataclasses.dataclass(frozen=True)
class ShapeTuple:
    """A shape that is one leaf of a tree."""

    shape_tuple: tuple[int, ...]


class TrainingCompleteError(Exception):
    pass


# Submissions use these only in annotations.
Workload = Tensor = Shape = RandomState = Hyperparameters = Timing = Steps = Any
ParameterKey = ParameterContainer = ParameterShapeTree = ParameterTypeTree = Any
OptimizerState = ModelAuxiliaryState = ModelInitState = UpdateReturn = Any
