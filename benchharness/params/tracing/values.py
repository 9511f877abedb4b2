"""What the interpreter knows of each value in a jaxpr.

It is an `Activation` if it depends on the inputs, and else a tuple of the views of the parameters
that it was computed from, which is empty for a constant.
"""

import dataclasses
from typing import NamedTuple

from benchharness.params.tracing.uses import Use
from benchharness.params.tracing.views import Piece, View


class Outputs(NamedTuple):
    """A kernel's output pieces on an activation's axes. A router has weighed those in `gated`."""

    view: View
    inputs: frozenset[Piece]
    gated: frozenset[Piece]


@dataclasses.dataclass(frozen=True, eq=False)
class Activation:
    """What is known of a value that depends on the inputs.

    Attributes:
        is_raw: No product or lookup has touched it.
        is_one_hot: It comes from comparing the inputs with something, so a product is a lookup.
        products: The last kernel on each path that leads to it.
        earlier: The kernels on those paths whose products feed another's.
        features: How many outputs the last product had. A larger added tensor is no bias.
        kernels: Those whose product it is, if nothing has been done to it since.
        outputs: Where its axes run along the outputs of kernels that may hold experts.
        rows: The lookups by a router whose result it is.
        identity: The same for a value that was only reshaped or cast.
    """

    is_raw: bool = False
    is_one_hot: bool = False
    products: frozenset[str] = frozenset()
    earlier: frozenset[str] = frozenset()
    features: int = 0
    kernels: tuple[str, ...] = ()
    outputs: tuple[Outputs, ...] = ()
    rows: tuple[Use, ...] = ()
    identity: object = dataclasses.field(default_factory=object)


Value = Activation | tuple[View, ...]
