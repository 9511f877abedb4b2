"""A report's tables, methods and figures as LaTeX, to be included in an article as they are."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

from benchharness.analysis.report.page import POWER_LAW, Page, PageTable, Plot
from benchharness.results.formatting import NO_VALUE

_PREAMBLE = "% Needs \\usepackage{booktabs} and \\usepackage[T1]{fontenc}.\n"
_FOR_FIGURES = (
    "% The figures need \\usepackage{graphicx}, and the folder plots beside this file.\n"
    "\\providecommand*{\\CurrentFilePath}{}\n"
    "\\edef\\benchharnessplots{\\ifx\\CurrentFilePath\\empty\\else\\CurrentFilePath/\\fi plots}\n"
)
_FIT_WIDTH = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_FIT_HEIGHT = r"\resizebox{!}{\ifdim\height>.75\textheight.75\textheight\else\height\fi}{%"
_MAX_WAITING_FLOATS = 24
"""With many more, LaTeX gives up."""
_COLUMN_INCHES = 4
_COLUMN_CHARACTERS, _PAGE_CHARACTERS = 50, 108
_GREEK = {
    "SMALL": "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho "
    "sigma tau upsilon phi chi psi omega",
    "CAPITAL": "Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega",
}
_BEYOND_PDFLATEX = re.compile(
    r"[^ -~\xa0-\u0125\u0141-\u0148\u014c-\u0165\u0168-\u017e\u2014\u2019\u2026]"
)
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
    **{
        unicodedata.lookup(f"GREEK {case} LETTER {name.replace('ambda', 'amda')}"): f"$\\{name}$"
        for case, names in _GREEK.items()
        for name in names.split()
    },
    **{chr(0x2080 + digit): f"$_{digit}$" for digit in range(10)},
}


def to_latex(tables: Iterable[PageTable]) -> str:
    return _PREAMBLE + "".join(_table(table, table.title, 1) for table in tables)


def paper_to_latex(page: Page, inches: Mapping[str, float]) -> str:
    """It includes the plots whose widths are in `inches`."""
    assert page.paper_table
    text = _prose(page.methods).replace(_latex(POWER_LAW), "$L = a D^{-B} + c$")
    parts = [rf"\paragraph{{Methods.}} {text}" + "\n"]
    if page.caveats:
        parts.append(rf"\paragraph{{Caveats.}} {_prose(' '.join(page.caveats))}" + "\n")
    labels = list(page.paper_table.rows[0]).index("Algorithm") + 1
    figures = page.paper_plots if inches else []
    parts.append(_table(page.paper_table, page.paper_table.caption, labels, bool(figures)))
    for section in page.follow_ups:
        parts.append(rf"\paragraph{{{_latex(section.title)}.}} {_prose(section.finding)}" + "\n")
    for number, plot in enumerate(figures):
        parts += [r"\clearpage"] if number and number % _MAX_WAITING_FLOATS == 0 else []
        parts.append(_figure(plot, inches[plot.name]))
    return _PREAMBLE + _FOR_FIGURES * bool(figures) + "\n".join(parts)


def _figure(plot: Plot, inches: float) -> str:
    kind = "figure" if inches <= _COLUMN_INCHES else "figure*"
    caption = _prose(f"{plot.title}. {plot.caption} {plot.limit}".strip())
    lines = [rf"\begin{{{kind}}}[tbp]", r"\centering"]
    lines += [_FIT_HEIGHT, _FIT_WIDTH, rf"\includegraphics{{\benchharnessplots/{plot.name}.pdf}}%"]
    lines += ["}}"]
    return "\n".join([*lines, rf"\caption{{{caption}}}", rf"\end{{{kind}}}", ""])


def _table(table: PageTable, caption: str, num_labels: int, has_graphicx: bool = False) -> str:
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
    body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header]
    body += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    lines += [_FIT_WIDTH, "\n".join(body) + "}"] if has_graphicx else body
    return "\n".join([*lines, rf"\end{{{kind}}}", ""])


def _prose(text: str) -> str:
    """A long name may break after its underscores and dots."""
    return re.sub(
        r"\S{25,}",
        lambda word: re.sub(r"(\\_|\.(?=[a-z]))", r"\1\\allowbreak{}", word[0]),
        _latex(text),
    )


def _latex(text: str) -> str:
    """A character that pdfLaTeX has not got shows as its code there, and as itself in XeLaTeX."""
    return _BEYOND_PDFLATEX.sub(
        lambda own: rf"\ifdefined\Umathchar {own[0]}\else[U+{ord(own[0]):04X}]\fi{{}}",
        unicodedata.normalize("NFC", text).translate(str.maketrans(_LATEX)),
    )
