"""Matplotlib's settings for the page, for a paper's column, and from the user's own file."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib

from benchharness.errors import InputError, suggestion
from benchharness.formats.text import read_text

Style = Mapping[Any, Any]

# Okabe and Ito's colours without the yellow. Markers and dashes also tell the lines apart.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
_ALWAYS: Style = {
    "axes.formatter.use_mathtext": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "benchharness",
    "text.parse_math": False,  # Names are the user's text.
    "text.usetex": False,
}
PAGE: Style = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={_COLORS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.formatter.useoffset": False,
    "figure.figsize": (9.6, 3.2),
    "font.size": 10,
    "grid.color": "#e8eaed",
    "pdf.fonttype": 42,
    **_ALWAYS,
}
_PAPER: Style = {
    **PAGE,
    "axes.linewidth": 0.6,
    "figure.figsize": (3.25, 2.2),
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "font.size": 9,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}


def read_style(name: str) -> Style:
    """A file changes the style `paper`."""
    if name == "paper":
        return _PAPER
    if not (file := Path(name).expanduser()).is_file():
        raise InputError(f"style must be `paper` or a .mplstyle file, and there is no file {name}.")
    text = read_text(file)
    for number, line in enumerate(text.splitlines(), 1):  # Matplotlib would go on without it.
        key = line.partition("#")[0].partition(":")[0].strip()
        if key and key not in matplotlib.rcParams:
            hint = suggestion(key, matplotlib.rcParams) or " A line is as `font.size: 8`."
            raise InputError(f"{file}, line {number}: {key} is no setting of Matplotlib.{hint}")
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, file.name)).write_text(text, "utf-8")  # It reads no other.
        try:
            own = matplotlib.rc_params_from_file(copy, True, use_default_template=False)
        except ValueError as error:
            raise InputError(f"{file} is no Matplotlib style: {error}.") from None
    if not own:
        raise InputError(f"{file} sets nothing. A line of a style is as `font.size: 8`.")
    if not own.get("figure.figsize", [1])[0] >= 1:
        raise InputError(f"{file}: figure.figsize must be at least 1 inch wide.")
    return {**_PAPER, **{key: own[key] for key in own if key != "backend"}, **_ALWAYS}
