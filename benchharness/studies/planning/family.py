"""The searches of one workload of the file, at all its scales, budgets and varied values."""

import dataclasses
from collections.abc import Sequence

from benchharness.plan.manifest import NEIGHBOURS, WorkloadPlan
from benchharness.studies.planning.growth import grow
from benchharness.studies.planning.retests import Retests
from benchharness.studies.planning.searching import Searcher
from benchharness.studies.search.lengths import local_trials
from benchharness.studies.spec.study_file import Study


@dataclasses.dataclass
class Group:
    """Searches that get the same number of trials."""

    searchers: list[Searcher]
    budget: int
    source: "Group | None"
    """The group whose searches these start from."""
    may_grow: bool = True
    ablations: list[Searcher] = dataclasses.field(default_factory=list)
    """They get that number too, once it is settled, and have no say in it."""


class Family:
    """Its searches are compared with each other, so they are all tuned by the same rules.

    They form one group, unless some start from their neighbours. Then each cell is a group, which
    begins when its neighbour's has ended.

    Args:
        cells: For each, its algorithms' searches and then their ablations'.
        goes_on: Whether the stored points stand.
    """

    def __init__(self, study: Study, cells: Sequence[list[Searcher]], goes_on: bool) -> None:
        self._study, self._goes_on = study, goes_on
        self.cells: dict[str, list[Searcher]] = {}
        self._retests: dict[str, list[Retests]] = {}
        self._group_of: dict[str, Group] = {}
        self._shared = Group([], self._resumed(cells[0][0], study.num_trials), None)
        self._is_warm = any(searchers[0].plan.starts_from for searchers in cells)
        for searchers in sorted(cells, key=lambda own: own[0].plan.is_baseline_only):
            self.add(searchers)

    @property
    def searchers(self) -> list[Searcher]:
        return [searcher for own in self.cells.values() for searcher in own]

    @property
    def retests(self) -> list[Retests]:
        return [each for own in self._retests.values() for each in own]

    def add(self, searchers: list[Searcher]) -> None:
        """Those of one more cell, after those of its neighbour."""
        plan, group = searchers[0].plan, self._shared
        self.cells[plan.name] = searchers
        own = [each for each in searchers if not each.origin]
        ablations = searchers[len(own) :]
        followed = () if plan.is_baseline_only else own
        self._retests[plan.name] = [Retests(each, own, self._goes_on) for each in followed]
        if plan.is_pilot:
            group = self._group_of[plan.starts_from or ""]
        elif self._is_warm or plan.is_automatic:
            budget = self._resumed(searchers[0], self._first_budget(own))
            source = self._group_of.get(plan.starts_from or "")
            group = Group(own, budget, source, ablations=ablations)
        elif not plan.tuned_at:
            group.searchers += own
            group.ablations += ablations
        self._group_of[plan.name] = group

    def plan(self, num_repeats: int) -> dict[str, WorkloadPlan]:
        """By name, as far as the finished trials allow."""
        for group in {id(group): group for group in self._group_of.values()}.values():
            self._advance(group, num_repeats)
        return {name: self._planned(name, num_repeats) for name in self.cells}

    def _advance(self, group: Group, num_repeats: int) -> None:
        """Only the first repeats decide how far the searches go on, so that more can be added."""
        first = self._study.num_studies
        for searcher in group.searchers:
            self._begin(group, searcher, first)
        begun = [searcher.rounds[:first] for searcher in group.searchers if searcher.rounds]
        group.may_grow = grow(begun, self._study.max_trials)
        if begun:
            group.budget = begun[0][0].budget
        if len(begun) < len(group.searchers) and group.budget < (self._study.max_trials or 0):
            waiting = (self._source_of(each) for each in group.searchers if not each.rounds)
            group.may_grow |= not all(source and source.has_crashed() for source in waiting)
        for searcher in group.ablations:
            searcher.example()
        for searcher in (*group.searchers, *group.ablations) if not group.may_grow else ():
            self._begin(group, searcher, num_repeats)

    def _begin(self, group: Group, searcher: Searcher, num_repeats: int) -> None:
        source = self._source_of(searcher)
        if source and not searcher.can_start_from(source):
            source = None
        if (
            source
            and group.source
            and (group.source.may_grow or not source.has_finished(num_repeats))
        ):
            searcher.example()  # So that a mistake shows before the first trial.
        else:
            searcher.begin(group.budget, num_repeats, source, self._goes_on)

    def _planned(self, name: str, num_repeats: int) -> WorkloadPlan:
        searchers, group = self.cells[name], self._group_of[name]
        plan = searchers[0].plan
        for searcher in searchers if plan.tuned_at or plan.is_pilot else ():
            source = self._source_of(searcher)
            assert source
            searcher.take_over(source, NEIGHBOURS if plan.tuned_at else (1,))
        budget = 1 if plan.is_pilot else group.budget
        searches = [searcher.planned(group.may_grow, num_repeats) for searcher in searchers]
        pairs = zip(self._retests[name], searches, strict=False)
        retests = [found for each, search in pairs for found in each.planned(search, budget)]
        return dataclasses.replace(
            plan,
            size=searchers[0].size,
            num_trials=budget if budget != self._study.num_trials else None,
            searches=tuple(search for search in searches if not search.origin),
            follow_ups=(*(search for search in searches if search.origin), *retests),
        )

    def _source_of(self, searcher: Searcher) -> Searcher | None:
        name = searcher.plan.starts_from
        if (cell := searcher.plan.cell) and cell.tuned_at:
            name = dataclasses.replace(cell, scale=cell.tuned_at).name
        sources = self.cells[name] if name else []
        return next((s for s in sources if s.algorithm.name == searcher.algorithm.name), None)

    def _first_budget(self, searchers: list[Searcher]) -> int:
        whole = self._study.num_trials
        for searcher in searchers:
            source = self._source_of(searcher)
            if not (source and searcher.can_start_from(source)):
                return whole
        assert source and source.plan.cell and searcher.plan.cell
        return local_trials(
            whole, (searcher.plan.cell.budget or 1) / (source.plan.cell.budget or 1)
        )

    def _resumed(self, searcher: Searcher, budget: int) -> int:
        """As far as the stored search had grown."""
        reached = searcher.stored.workload.num_trials if self._goes_on and searcher.stored else 0
        return max(budget, min(reached or 0, self._study.max_trials or 0))
