"""Finds a model's residual branches: values that are added to what they were computed from."""

import dataclasses

from benchharness.errors import InputError
from benchharness.mup.dataflow import Dataflow, Node
from benchharness.mup.multipliers import Site
from benchharness.params.tracing.views import KEEPING_VALUES, REARRANGING


@dataclasses.dataclass(frozen=True)
class Branch:
    """`end` is added to the residual stream, and `paths` has the tensors that only it needs."""

    end: Node
    paths: list[str]


def find_branches(flow: Dataflow) -> list[Branch]:
    branches = []
    terms: dict[Node, int] = {}  # For each value, the set of those that it is a sum of.
    for node in flow.nodes:
        terms[node] = node.bit if node.has_data else 0
        if node.operation in ("add", *KEEPING_VALUES):
            for operand in node.operands:
                terms[node] |= terms[operand]
        if node.operation != "add":
            continue
        for stream, end in (node.operands, node.operands[::-1]):
            if terms[stream] & end.behind_product and not terms[stream] & terms[end]:
                own = end.ancestors & ~stream.ancestors
                paths = [path for path, tensor in flow.params.items() if tensor.bit & own]
                branches += [Branch(part, paths) for part in _summands(end)]
                break
    return branches


def depth_of(branches: list[Branch]) -> int:
    return sum(branch.end.repeats for branch in branches)


def sites_to_scale(flow: Dataflow, branches: list[Branch]) -> set[Site]:
    """Methods whose outputs, if multiplied, multiply each branch once and nothing else."""
    chains = [_linear_chain(branch.end) for branch in branches]
    at_ends = {node for chain in chains for node in chain}
    elsewhere = {node.site for node in flow.nodes if node not in at_ends}
    usable = [[n.site for n in chain if n.site and n.site not in elsewhere] for chain in chains]
    chosen = {sites[-1] for sites in usable if sites}
    for branch, sites in zip(branches, usable, strict=True):
        if sum(site in chosen for site in sites) != 1:
            raise InputError(
                f"completep must scale the residual branch with {', '.join(branch.paths[:3])}, but "
                "what is added to the stream is not the output of a Linen module that serves only "
                "that purpose. Make the branch a module, as in x + Branch()(x), or use mup."
            )
    return chosen


def _summands(node: Node) -> list[Node]:
    """The two branches of `x + (attention + mlp)`."""
    if node.operation == "add" and all(operand.has_data for operand in node.operands):
        return [part for operand in node.operands for part in _summands(operand)]
    return [node]


def _linear_chain(node: Node) -> list[Node]:
    """`node`, and the earlier values that it is proportional to."""
    with_data = [operand for operand in node.operands if operand.has_data]
    is_linear = len(with_data) == 1 and node.operation in (*REARRANGING, "mul")
    return [node, *(_linear_chain(with_data[0]) if is_linear else [])]
