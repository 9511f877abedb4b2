"""The content of a report's page, and its rendering as HTML and LaTeX."""

import base64
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING

import pandas as pd

from benchharness.results.formatting import NO_VALUE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POWER_LAW = "L = a D^-B + c"


@dataclasses.dataclass(frozen=True)
class Plot:
    name: str
    """The name of its PDF file."""
    title: str
    caption: str
    draw: "Callable[[Figure], None]"
    limit: str = ""
    """As for a table."""


@dataclasses.dataclass(frozen=True)
class PageTable:
    title: str
    caption: str
    rows: list[dict[str, str]]
    limit: str = ""
    """What its intervals are about, if not the algorithms. No caption may go without it."""


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Plot | PageTable]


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
    summaries: list[PageTable]
    """Written beside the page, as LaTeX."""
    headlines: dict[str, str] = dataclasses.field(default_factory=dict)
    """They come before the verdicts."""
    lead: list[Section] = dataclasses.field(default_factory=list)
    """The evidence for the headlines, which comes before the verdicts too."""
    methods: str = ""
    caveats: list[str] = dataclasses.field(default_factory=list)
    """What a paper's reader must know beside the methods."""
    paper_table: PageTable | None = None

    @property
    def plots(self) -> list[Plot]:
        sections = (*self.lead, *self.sections)
        return [b for section in sections for b in section.blocks if isinstance(b, Plot)]


def to_html(page: Page, pictures: Mapping[str, bytes]) -> str:
    """`pictures` has each plot's SVG. They are embedded as images, so cannot run scripts."""
    import jinja2

    template = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    encoded = {name: base64.b64encode(svg).decode() for name, svg in pictures.items()}
    return environment.from_string(template).render(page=page, pictures=encoded)


def to_latex(tables: Iterable[PageTable]) -> str:
    return _PREAMBLE + "".join(_latex_table(table, table.title, 1) for table in tables)


def paper_to_latex(methods: str, table: PageTable, caveats: Sequence[str] = ()) -> str:
    labels = list(table.rows[0]).index("Algorithm") + 1
    text = _latex(methods).replace(_latex(POWER_LAW), "$L = a D^{-B} + c$")
    paragraph = rf"\paragraph{{Methods.}} {text}"
    if caveats:
        paragraph += "\n\n" + rf"\paragraph{{Caveats.}} {_latex(' '.join(caveats))}"
    return f"{_PREAMBLE}{paragraph}\n\n{_latex_table(table, table.caption, labels)}"


def _latex_table(table: PageTable, caption: str, num_labels: int) -> str:
    """The first `num_labels` columns are set to the left, and the others to the right."""
    header, *rows = (
        " & ".join(f"{{{_latex(cell)}}}" for cell in cells) + r" \\"
        for cells in (table.rows[0], *(row.values() for row in table.rows))
    )
    if table.limit:
        caption = f"{caption.removesuffix('.')}. {table.limit}"
    columns = ("l" * num_labels).ljust(len(table.rows[0]), "r")
    lines = [r"\begin{table}", r"\centering\small", rf"\caption{{{_latex(caption)}}}"]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header]
    lines += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


_PREAMBLE = "% Needs \\usepackage{booktabs} and \\usepackage[T1]{fontenc}.\n"
_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
    NO_VALUE: "--",
    "\N{DAGGER}": r"\dag{}",
    "\N{INFINITY}": r"$\infty$",
}


def _latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))
