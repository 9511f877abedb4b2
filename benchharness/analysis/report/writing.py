"""Writes the report of a study, or of plain trials."""

import dataclasses
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from benchharness.analysis.report.latex import paper_to_latex, to_latex
from benchharness.analysis.report.page import Page, to_html
from benchharness.errors import InputError
from benchharness.formats.sheets import to_csv
from benchharness.plan.manifest import is_study, read_manifest
from benchharness.results.joining import join_studies
from benchharness.results.loading import studies_of, trial_paths
from benchharness.results.records import Record, read_record
from benchharness.results.study_results import Results, check_has_target, load_results
from benchharness.storage.buckets.folders import flush, with_urls
from benchharness.storage.files import check_writable, write_atomically

REPORT_FILE = "report.html"
_NO_RESULTS = b'<meta name="state" content="no results yet">'


@dataclasses.dataclass(frozen=True)
class WrittenReport:
    tables: dict[str, pd.DataFrame]
    text: str
    """The verdicts and warnings for a terminal, then the page's path."""
    page: Page


def write_report(
    directories: Sequence[Path],
    output: Path | None = None,
    read: Callable[[Path], Record] = read_record,
    style: str | None = None,
    is_final: bool = True,
) -> WrittenReport:
    """`style` is that of the PDF files, which `paper.tex` then includes."""
    # These import matplotlib.
    from benchharness.analysis.report.plots.charts import render
    from benchharness.analysis.report.plots.styles import read_style
    from benchharness.analysis.report.sections.explanation_section import add_explanations
    from benchharness.analysis.report.study_page import study_page
    from benchharness.analysis.report.trials_page import trials_page

    first, settings = directories[0], read_style(style) if style else None
    output = output or (first.parent if first.is_file() else first)
    if any(map(is_study, directories)):
        results = _load_studies(directories, read)
        for run in results.runs:
            check_has_target(run.workload.target, run.record)
        page = study_page(results)
        add_explanations(page, results)
    else:
        paths = trial_paths(directories)
        page = trials_page([read_record(path) for path in paths])
        page.notes.extend(
            f"The trials of the study {study} count as plain ones here. For its verdicts: "
            f"benchharness report {shlex.quote(str(study))}"
            for study in studies_of(paths)
        )
    if is_study(output) and output.resolve() != first.resolve():
        raise InputError(f"{output} holds another study's report. Use another --output_dir.")
    pictures = {plot.name: render(plot.draw) for plot in page.plots}
    inches = {}
    if settings:
        for plot in page.plots:
            pictures[plot.name] |= render(plot.draw, settings, ["pdf"])
            inches[plot.name] = settings["figure.figsize"][0]
    files: dict[str, str | bytes] = {
        **{f"plots/{name}.pdf": formats["pdf"] for name, formats in pictures.items()},
        **{f"{name}.csv": to_csv(table) for name, table in page.tables.items()},
        "summary.tex": to_latex(page.summaries),
        REPORT_FILE: to_html(page, {name: formats["svg"] for name, formats in pictures.items()}),
    }
    if page.paper_table:
        files["paper.tex"] = paper_to_latex(page, inches)
    _prepare_folder(output, list(files))
    for name, content in files.items():
        write_atomically(output / name, with_urls(content) if isinstance(content, str) else content)
    if is_final:
        flush(output)  # No verdict is shown before the bucket has it.
    sentences = page.headlines | page.verdicts | page.findings
    lines = [f"{name}: {sentence}" for name, sentence in sentences.items()]
    lines += [*page.notes, *(f"Warning: {warning}" for warning in page.warnings)]
    return WrittenReport(page.tables, "\n".join([*lines, str(output / REPORT_FILE)]), page)


def write_placeholder(directory: Path, page: Page) -> None:
    """A page without results, which stands where the report will."""
    write_atomically(directory / REPORT_FILE, to_html(page, {}))


def was_reported(directory: Path) -> bool:
    """Whether someone may have seen the study's results."""
    if (directory / "summary.csv").exists():  # A running sweep may have written over the page.
        return True
    file = directory / REPORT_FILE
    return file.exists() and _NO_RESULTS not in file.read_bytes()


def _load_studies(directories: Sequence[Path], read: Callable[[Path], Record]) -> Results:
    """One study, or several joined."""
    if plain := [directory for directory in directories if not is_study(directory)]:
        raise InputError(f"{plain[0]} is no study, and a study can be joined only with studies.")
    studies = [load_results(directory, read_manifest(directory), read) for directory in directories]
    return join_studies(studies) if len(studies) > 1 else studies[0]


def _prepare_folder(output: Path, names: list[str]) -> None:
    """Refuses to overwrite files that no report wrote, and removes an earlier report's extras."""
    marker = output / "plots" / ".report"
    taken = [name for name in names if (output / name).exists()]
    if taken and not marker.exists() and not is_study(output):
        raise InputError(f"{output} has a {taken[0]} that is no report's. Pass --output_dir.")
    try:
        check_writable(output)
    except InputError as error:
        raise InputError(f"{error} Pass --output_dir.") from None
    earlier = marker.read_text(errors="replace").split() if marker.exists() else []
    for file in [*output.glob("*.csv"), *marker.parent.glob("*.pdf")]:
        if (name := file.relative_to(output).as_posix()) in earlier and name not in names:
            file.unlink()
    write_atomically(marker, "\n".join(names))
