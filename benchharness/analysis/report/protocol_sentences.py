"""Says how a study was run, and what that means for its verdicts."""

from collections.abc import Sequence

from benchharness.analysis.formatting import counted, join_counted, join_some
from benchharness.analysis.results.ledger import Ledger
from benchharness.analysis.results.manifest import Manifest
from benchharness.analysis.statistics.inference import MIN_REPEATS
from benchharness.analysis.statistics.verdicts import Comparison


def introduction(manifest: Manifest, ledger: Ledger) -> str:
    sentences = [*_tuning(manifest, ledger), *_retest(manifest, ledger)]
    if (repeats := len(manifest.retest_seeds)) > 1:
        sentences.append(f"All this was repeated independently, {repeats} times in all.")
    sentences.append("Verdicts rest on the retest alone, and brackets hold 95% intervals.")
    return " ".join(sentences)


def notes(manifest: Manifest, ledger: Ledger, comparisons: Sequence[Comparison]) -> list[str]:
    found = [_confirmations(manifest, ledger)] if manifest.confirmations else []
    if len(manifest.retest_seeds) < MIN_REPEATS and any(row.test for row in comparisons):
        what = "speed-ups and verdicts" if manifest.baseline else "verdicts"
        found.append(
            f"These {what} hold for the selected configurations, and one algorithm may just have "
            "been luckier in its search. To judge the algorithms themselves, set num_studies to "
            f"{MIN_REPEATS} or more."
        )
    return found


def _tuning(manifest: Manifest, ledger: Ledger) -> list[str]:
    if manifest.prune:
        budget = f"the steps of {counted(manifest.budget, 'full trial')}"
    else:
        budget = counted(manifest.budget, "trial")
    if dropped := sum(spending.dropped_trials for spending in ledger.values()):
        names = dict.fromkeys(name for (_, name), own in ledger.items() if own.dropped_trials)
        sentences = [
            f"Each search may now use {budget}, but earlier versions of this study spent "
            f"{counted(dropped, 'more tuning trial')} on {join_some(list(names))}."
        ]
    else:
        sentences = [f"Each algorithm's hparams were tuned in up to {budget}."]
    searches = (search for workload in manifest.workloads for search in workload.searches)
    if manifest.search == "adaptive" and any(s.space and s.had_rounds for s in searches):
        sentences.append("The search went in rounds, each guided by the results before it.")
    if scales := list(dict.fromkeys(filter(None, (w.tuned_at for w in manifest.workloads)))):
        sentences.append(
            f"Scales that were not searched took the best point at {join_some(scales)}, and "
            "checked half and twice its learning rate."
        )
    if manifest.prune:
        sentences.append("Hopeless trials could be stopped early, to leave room for more.")
    return sentences


def _reuses_seeds(ledger: Ledger) -> bool:
    return any(spending.reuses_seeds for spending in ledger.values())


def _retest(manifest: Manifest, ledger: Ledger) -> list[str]:
    is_reused = _reuses_seeds(ledger)
    kind = "seed" if is_reused or manifest.exploratory else "fresh seed"
    sentences = [
        "The best point was then retested: trained again on "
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
