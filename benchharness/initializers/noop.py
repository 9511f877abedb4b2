"""The default initializer."""

from benchharness.initializers.context import InitContext
from benchharness.params.paths import Tree
from benchharness.registry import initializers


@initializers.register("noop")
def noop(params: Tree, context: InitContext) -> Tree:
    """Keeps the model's own initial parameters."""
    return params
