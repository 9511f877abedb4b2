"""AlgoPerf's `ParameterType` of each tensor, from the table of roles."""

from collections.abc import Collection

from benchharness.params.roles import Roles

_PROJECTIONS = {"query": "Q", "key": "K", "value": "V", "out": "OUT", "qkv": "QKV", "kv": "KV"}


def type_name(path: str, roles: Roles, statistics: Collection[str]) -> str:
    """`statistics` has the paths of the model's `batch_stats`.

    Roles do not tell attention's projections apart, so those are known by Flax's names.
    """
    row, layer = roles[path], path.rpartition("/")[0]
    siblings = [other.role for at, other in roles.items() if at.rpartition("/")[0] == layer]
    block, _, name = layer.rpartition("/")
    in_attention = any(at.startswith((f"{block}/query/", f"{block}/qkv/")) for at in roles)
    projection = _PROJECTIONS.get(name) if in_attention else None
    if row.role == "embedding":
        return "EMBEDDING"
    if row.is_kernel and projection:
        return f"ATTENTION_{projection}"
    if row.is_kernel:
        return "CONV_WEIGHT" if row.window else "WEIGHT"
    if row.role == "other":
        return "WEIGHT"
    if any(at.rpartition("/")[0] == layer for at in statistics):
        return f"BATCH_NORM_{row.role.upper()}"
    if "scale" in siblings and set(siblings) <= {"scale", "bias"}:
        return f"LAYER_NORM_{row.role.upper()}"
    if row.role == "bias":
        return "ATTENTION_BIAS" if projection else "BIAS"
    return "WEIGHT"
