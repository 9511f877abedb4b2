"""Keeps `report.html` up to date while a sweep runs."""

import contextlib
import time

from benchharness.analysis.report.page import Page, PageTable, Section
from benchharness.analysis.report.writing import was_reported, write_placeholder, write_report
from benchharness.errors import InputError
from benchharness.results.study_results import load_results
from benchharness.studies.executors.jobs import Plan
from benchharness.studies.status.standing import status_of

_SECONDS = 30
_MAX_SHARE_OF_TIME = 0.02


class LivePage:
    """It shows the status alone, since someone who has seen results may act on them.

    A study that has been reported on already keeps a whole report.
    """

    def __init__(self) -> None:
        self._due: float | None = None

    def update(self, plan: Plan) -> None:
        began, is_first = time.monotonic(), self._due is None
        if began < (self._due or 0):
            return
        with contextlib.suppress(InputError):  # The last report names a damaged trial.
            if not was_reported(plan.directory):
                write_placeholder(plan.directory, _page(plan))
            elif not is_first:
                write_report([plan.directory], read=plan.read, is_final=False)
        self._due = began + max(_SECONDS, (time.monotonic() - began) / _MAX_SHARE_OF_TIME)


def _page(plan: Plan) -> Page:
    status = status_of(load_results(plan.directory, plan.manifest, plan.read))
    caption = "Done counts the tuning trials and the retests."
    return Page(
        title=f"Study: {plan.manifest.title}",
        headlines={"Running": status.summary},
        introduction=(
            f"As of {time.strftime('%H:%M:%S')}. This page refreshes itself, and becomes the "
            "report when the study ends."
        ),
        sections=[Section("Progress", [PageTable("Each search", caption, status.rows)])],
        is_running=True,
    )
