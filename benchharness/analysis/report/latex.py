"""A report's tables, methods and figures as LaTeX, to be included in an article as they are."""

from collections.abc import Iterable, Mapping

from benchharness.analysis.report.page import POWER_LAW, Page, PageTable, Plot
from benchharness.results.formatting import NO_VALUE

_PREAMBLE = "% Needs \\usepackage{booktabs} and \\usepackage[T1]{fontenc}.\n"
_FOR_FIGURES = (
    "% The figures need \\usepackage{graphicx}, and the folder plots beside this file.\n"
    "\\providecommand{\\CurrentFilePath}{}\n"
    "\\edef\\benchharnessplots{\\ifx\\CurrentFilePath\\empty\\else\\CurrentFilePath/\\fi plots}\n"
)
_COLUMN_INCHES = 4
_COLUMN_CHARACTERS, _PAGE_CHARACTERS = 50, 108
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
    "\N{MINUS SIGN}": "$-$",
    "\N{GREEK SMALL LETTER BETA}": r"$\beta$",
    **{chr(0x2080 + digit): f"$_{digit}$" for digit in range(10)},
}


def to_latex(tables: Iterable[PageTable]) -> str:
    return _PREAMBLE + "".join(_table(table, table.title, 1) for table in tables)


def paper_to_latex(page: Page, inches: Mapping[str, float]) -> str:
    """It includes the plots whose widths are in `inches`."""
    assert page.paper_table
    text = _latex(page.methods).replace(_latex(POWER_LAW), "$L = a D^{-B} + c$")
    parts = [rf"\paragraph{{Methods.}} {text}" + "\n"]
    if page.caveats:
        parts.append(rf"\paragraph{{Caveats.}} {_latex(' '.join(page.caveats))}" + "\n")
    labels = list(page.paper_table.rows[0]).index("Algorithm") + 1
    parts.append(_table(page.paper_table, page.paper_table.caption, labels))
    figures = page.paper_plots if inches else []
    for section in page.follow_ups:
        parts.append(rf"\paragraph{{{_latex(section.title)}.}} {_latex(section.finding)}" + "\n")
    parts += (_figure(plot, inches[plot.name]) for plot in figures)
    return _PREAMBLE + _FOR_FIGURES * bool(figures) + "\n".join(parts)


def _figure(plot: Plot, inches: float) -> str:
    kind = "figure" if inches <= _COLUMN_INCHES else "figure*"
    caption = _latex(f"{plot.title}. {plot.caption} {plot.limit}".strip())
    lines = [rf"\begin{{{kind}}}[tbp]", r"\centering"]
    lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    lines += [rf"\includegraphics{{\benchharnessplots/{plot.name}.pdf}}}}"]
    return "\n".join([*lines, rf"\caption{{{caption}}}", rf"\end{{{kind}}}", ""])


def _table(table: PageTable, caption: str, num_labels: int) -> str:
    """The first `num_labels` columns are set to the left. A wide table spans both columns."""
    cells = [list(table.rows[0]), *(list(row.values()) for row in table.rows)]
    header, *rows = (" & ".join(f"{{{_latex(cell)}}}" for cell in row) + r" \\" for row in cells)
    if table.limit:
        caption = f"{caption.removesuffix('.')}. {table.limit}"
    width = sum(max(map(len, column)) + 3 for column in zip(*cells, strict=True))
    kind = "table" if width <= _COLUMN_CHARACTERS else "table*"
    size = r"\small" if width <= _PAGE_CHARACTERS else r"\scriptsize"
    columns = ("l" * num_labels).ljust(len(table.rows[0]), "r")
    lines = [rf"\begin{{{kind}}}", rf"\centering{size}", rf"\caption{{{_latex(caption)}}}"]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header]
    lines += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", rf"\end{{{kind}}}"]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))
