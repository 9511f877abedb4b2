"""Says how much tuning each algorithm got, and what that leaves a result to be about."""

import collections
from collections.abc import Iterator, Sequence

from benchharness.analysis.statistics.verdicts import scope_of
from benchharness.plan.manifest import AS_IT_IS, MIN_LOCAL_TRIALS
from benchharness.results.formatting import counted, join_some, join_with_and
from benchharness.results.study_results import Entry, Results


def amounts(results: Results) -> Iterator[str]:
    """What the searches got, which for a list of points may be less than they were allowed."""
    manifest, names = results.manifest, collections.defaultdict(list)
    for name, entries in searched_entries(results).items():
        names[_amount(entries, manifest.prune)].append(name)
    untuned = names.pop("", [])
    if not names:
        yield "No algorithm was tuned: each ran with one fixed set of hparams."
        return
    if len(names) == 1 and not untuned:
        yield f"Each algorithm was tuned in {next(iter(names))}."
    else:
        each = (f"{amount} for {join_with_and(own)}" for amount, own in names.items())
        yield f"Tuning had {'; '.join(each)}."
    local = [
        e for w in results.workloads if w.plan.starts_from for e in w.entries if e.search.space
    ]
    if manifest.search == "adaptive" and manifest.budget > MIN_LOCAL_TRIALS and local:
        yield (
            "At each further budget or scale, a repeat's search went on from that at its "
            f"neighbour, for another {_amount(local, manifest.prune) or 'trial'}."
        )
    if untuned:
        yield f"There was no tuning for {join_with_and(untuned)}."
    if manifest.max_trials and manifest.max_trials > manifest.budget:
        yield (
            f"Searches began with {counted(manifest.budget, 'trial')}. All those of a workload "
            "went on by equal amounts while any still gained on its tuning trials, up to "
            f"{manifest.max_trials:,}."
        )


def raised(results: Results) -> list[str]:
    """Raising the budget until the verdict pleases is a way to get a false one."""
    if not (earlier := results.manifest.earlier_num_trials):
        return []
    return [
        f"The tuning budget was raised {counted(len(earlier), 'time')} after results had been "
        f"seen: earlier reports had num_trials of {join_with_and([f'{n:,}' for n in earlier])}."
    ]


def limit_of_scope(entries: Sequence[Entry]) -> str:
    """A sentence for results that are not about the algorithms themselves. Else empty."""
    compared = [entry for entry in entries if entry.name != AS_IT_IS]  # Its name says so.
    entries = compared if len({entry.name for entry in compared}) > 1 else entries
    if scope_of(entries) == "algorithms":
        return ""
    everyone = dict.fromkeys(entry.name for entry in entries)
    untuned = list(dict.fromkeys(entry.name for entry in entries if not entry.is_tuned))
    subject = "This" if len(everyone) <= 2 else "Each comparison"
    if len(untuned) == len(everyone):
        reason = "nothing was tuned"
    elif scope_of([entry for entry in entries if entry.is_tuned]) != "algorithms":
        reason = f"tuning was done only {'once' if len(entries[0].repeats) == 1 else 'twice'}"
    else:
        reason = f"{join_some(untuned)} had no tuning"
        subject += f" with {join_some(untuned)}" if len(everyone) > 2 else ""
    what = "two configurations" if len(everyone) > 1 else "one configuration"
    return f"{subject} is about {what} only, since {reason}."


def searched_entries(results: Results) -> dict[str, list[Entry]]:
    """By algorithm, without the searches that took their point, or their start, from another."""
    found = collections.defaultdict(list)
    for workload in results.workloads:
        for entry in (
            () if workload.plan.tuned_at or workload.plan.starts_from else workload.entries
        ):
            found[entry.name].append(entry)
    return found


def _amount(entries: Sequence[Entry], prunes: bool) -> str:
    """`16 trials` or `16 to 32 trials`. Empty without tuning."""
    if not any(entry.is_tuned for entry in entries):
        return ""
    counts = [count for entry in entries for count in entry.trials_given]
    fewest = f"{min(counts):,} to " if min(counts) < max(counts) else ""
    if prunes:
        return f"the steps of {fewest}{counted(max(counts), 'full trial')}"
    return fewest + counted(max(counts), "trial")
