"""The default initializer."""

from benchharness.initializers.context import InitContext
from benchharness.registry import initializers
from benchharness.trees import Tree


@initializers.register("noop")
def noop(params: Tree, context: InitContext) -> Tree:
    """Keeps the model's own initial parameters."""
    return params
