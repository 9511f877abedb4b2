"""Says how a study was run and tuned, and what that means for its verdicts."""

import collections
from collections.abc import Iterator, Sequence

from benchharness.analysis.statistics.inference import MIN_REPEATS
from benchharness.analysis.statistics.verdicts import Comparison, scope_of
from benchharness.plan.manifest import Manifest
from benchharness.results.formatting import counted, join_counted, join_some, join_with_and
from benchharness.results.ledger import Ledger
from benchharness.results.study_results import Entry, Results


def introduction(results: Results, ledger: Ledger) -> str:
    manifest = results.manifest
    sentences = [*_tuning(results, ledger), *_retest(results, ledger)]
    if (repeats := len(manifest.retest_seeds)) > 1:
        sentences.append(f"All this was repeated independently, {repeats} times in all.")
    sentences.append("Verdicts rest on the retest alone, and brackets hold 95% intervals.")
    return " ".join(sentences)


def notes(results: Results, ledger: Ledger, comparisons: Sequence[Comparison]) -> list[str]:
    manifest = results.manifest
    found = [_confirmations(manifest, ledger)] if manifest.confirmations else []
    found += raised(results)
    is_tested = any(row.test for row in comparisons)
    if is_tested and results.is_tuned and len(manifest.retest_seeds) < MIN_REPEATS:
        found.append(
            "One algorithm may just have been luckier in its search. To judge the algorithms "
            f"themselves, set num_studies to {MIN_REPEATS} or more."
        )
    return found


def _tuning(results: Results, ledger: Ledger) -> list[str]:
    manifest, sentences = results.manifest, list(amounts(results))
    if dropped := sum(spending.dropped_trials for spending in ledger.values()):
        names = dict.fromkeys(name for (_, name), own in ledger.items() if own.dropped_trials)
        sentences.append(
            f"Earlier versions of this study spent {counted(dropped, 'more tuning trial')} on "
            f"{join_some(list(names))}."
        )
    searches = (search for workload in manifest.workloads for search in workload.searches)
    if manifest.search == "adaptive" and any(s.space and s.had_rounds for s in searches):
        sentences.append("The search went in rounds, each guided by the results before it.")
    if scales := list(dict.fromkeys(filter(None, (w.tuned_at for w in manifest.workloads)))):
        sentences.append(
            f"Scales that were not searched took the best point at {join_some(scales)}, and "
            "checked half and twice its learning rate."
        )
    if manifest.prune and results.is_tuned:
        sentences.append("Hopeless trials could be stopped early, to leave room for more.")
    return sentences


def _reuses_seeds(ledger: Ledger) -> bool:
    return any(spending.reuses_seeds for spending in ledger.values())


def _retest(results: Results, ledger: Ledger) -> list[str]:
    manifest, is_reused = results.manifest, _reuses_seeds(ledger)
    kind = "seed" if is_reused or manifest.exploratory else "fresh seed"
    sentences = [
        f"{'The best point' if results.is_tuned else 'Each'} was then retested: trained again on "
        f"{counted(len(manifest.retest_seeds[0]), kind)}, the same for every algorithm."
    ]
    if is_reused:
        sentences.append("Earlier selections had already been retested on these seeds.")
    return sentences


def _confirmations(manifest: Manifest, ledger: Ledger) -> str:
    sentences = [f"This study has had {counted(manifest.confirmations, 'confirmation')}."]
    if manifest.exploratory:
        sentences.append("It was edited again after the last one.")
    else:
        sentences.append("The last one drew seeds that no report had used.")
        if manifest.edits:
            sentences.append(f"Before that, {join_counted(manifest.edits, 6)}.")
        if _reuses_seeds(ledger):
            sentences.append(
                "Since then, a selection has changed, and those seeds were used again."
            )
    if manifest.confirmations > 1:
        sentences.append("Each confirmation is one more chance of a false winner.")
    return " ".join(sentences)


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
    """By algorithm, without the scales that took their point from another."""
    found = collections.defaultdict(list)
    for workload in results.workloads:
        for entry in () if workload.plan.tuned_at else workload.entries:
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
