"""The content of a report's page, and its rendering as HTML."""

import base64
import dataclasses
import re
from collections.abc import Callable, Mapping
from importlib import resources
from typing import TYPE_CHECKING

import pandas as pd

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
    is_for_paper: bool = True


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
    finding: str = ""
    """What it shows, in a sentence or two."""

    @property
    def plots(self) -> list[Plot]:
        return [block for block in self.blocks if isinstance(block, Plot)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Page:
    """Its first screen has the headlines, or else the verdicts; one plot; and the introduction."""

    title: str
    introduction: str
    headlines: dict[str, str] = dataclasses.field(default_factory=dict)
    verdicts: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    lead: list[Section] = dataclasses.field(default_factory=list)
    """The evidence for the headlines."""
    follow_ups: list[Section] = dataclasses.field(default_factory=list)
    sections: list[Section]
    appendix: list[Section] = dataclasses.field(default_factory=list)
    """Those of the budgets that only the baseline ran, which are folded away."""
    tables: dict[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    """Written beside the page, as CSV files of these names."""
    summaries: list[PageTable] = dataclasses.field(default_factory=list)
    """Written beside the page, as LaTeX."""
    methods: str = ""
    caveats: list[str] = dataclasses.field(default_factory=list)
    """What a paper's reader must know beside the methods."""
    paper_table: PageTable | None = None
    is_running: bool = False

    @property
    def plots(self) -> list[Plot]:
        sections = (*self.lead, *self.follow_ups, *self.sections, *self.appendix)
        return [plot for section in sections for plot in section.plots]

    @property
    def first_plot(self) -> Plot | None:
        return next((p for section in (*self.lead, *self.sections) for p in section.plots), None)

    @property
    def paper_plots(self) -> list[Plot]:
        """Those of the results. Out of its section, a title that recurs must say where it is."""
        found = [(section, plot) for section in self.lead for plot in section.plots]
        found = [pair for pair in found if pair[1].is_for_paper]
        found = found or [(section, p) for section in self.sections for p in section.plots[:1]]
        found += [(section, plot) for section in self.follow_ups for plot in section.plots]
        titles = [plot.title for _, plot in found]
        return [
            dataclasses.replace(plot, title=section.title) if titles.count(plot.title) > 1 else plot
            for section, plot in found
        ]

    @property
    def findings(self) -> dict[str, str]:
        return {section.title: section.finding for section in self.follow_ups}


def to_html(page: Page, pictures: Mapping[str, bytes]) -> str:
    """`pictures` has each plot's SVG. They are embedded as images, so cannot run scripts."""
    import jinja2

    template = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    encoded = {name: base64.b64encode(svg).decode() for name, svg in pictures.items()}
    is_wide = {name: _is_wide(svg) for name, svg in pictures.items()}
    return environment.from_string(template).render(page=page, pictures=encoded, is_wide=is_wide)


def _is_wide(svg: bytes) -> bool:
    """Whether its type would be too small to read on a phone."""
    match = re.search(rb'width="([\d.]+)pt"', svg)
    return bool(match and float(match[1]) > 7 * 72)
