"""What a report holds, and its form as one HTML file."""

import base64
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from importlib import resources
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NO_VALUE = "\N{EN DASH}"


@dataclasses.dataclass(frozen=True)
class Plot:
    name: str
    """Of its PDF."""
    title: str
    caption: str
    draw: "Callable[[Figure], None]"


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    caption: str
    rows: list[dict[str, str]]


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Plot | Table]


@dataclasses.dataclass(frozen=True)
class Page:
    title: str
    introduction: str
    verdicts: dict[str, str]
    notes: list[str]
    warnings: list[str]
    sections: list[Section]
    tables: dict[str, pd.DataFrame]
    """Written beside the page, as CSV files of these names."""
    summaries: list[Table]
    """Written beside the page, as LaTeX."""

    @property
    def plots(self) -> list[Plot]:
        return [b for section in self.sections for b in section.blocks if isinstance(b, Plot)]


def to_html(page: Page, pictures: Mapping[str, bytes]) -> str:
    """`pictures` has each plot's SVG. As an image, nothing in one can run or style the page."""
    import jinja2

    template = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    encoded = {name: base64.b64encode(svg).decode() for name, svg in pictures.items()}
    return environment.from_string(template).render(page=page, pictures=encoded)


def to_latex(tables: Iterable[Table]) -> str:
    lines = [r"% Needs \usepackage{booktabs} and \usepackage[T1]{fontenc}."]
    for table in tables:
        header, *rows = (
            " & ".join(f"{{{_latex(cell)}}}" for cell in cells) + r" \\"
            for cells in (table.rows[0], *(row.values() for row in table.rows))
        )
        lines += [r"\begin{table}", r"\centering\small", rf"\caption{{{_latex(table.title)}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(table.rows[0]) - 1)}}}", r"\toprule", header]
        lines += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def shown(value: Any) -> str:
    """Numbers get three digits, and whole numbers all of theirs."""
    if not isinstance(value, float):
        return NO_VALUE if value is None else str(value)
    if math.isnan(value):
        return NO_VALUE
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"


def with_interval(mean: float, low: float, high: float) -> str:
    """With as many digits as it takes to tell the ends apart."""
    if math.isnan(low):
        return shown(mean)
    digits = next((n for n in range(3, 7) if f"{low:.{n - 1}g}" != f"{high:.{n - 1}g}"), 3)
    write = shown if digits == 3 else functools.partial(str.format, f"{{:.{digits}g}}")
    return f"{write(mean)} ({write(low)} to {write(high)})"


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
    NO_VALUE: "--",
}


def _latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))
