"""Says how a study was run, and what that means for its verdicts."""

from collections.abc import Sequence

from benchharness.analysis.report.sentences import tuning_sentences
from benchharness.analysis.report.sentences.verdict_sentences import what_would_decide
from benchharness.analysis.statistics.inference import MIN_REPEATS
from benchharness.analysis.statistics.verdicts import Comparison
from benchharness.plan.manifest import Manifest
from benchharness.results.formatting import counted, join_counted, join_some
from benchharness.results.ledger import Ledger
from benchharness.results.study_results import Results


def introduction(results: Results, ledger: Ledger) -> str:
    manifest = results.manifest
    sentences = [*_tuning(results, ledger), *_retest(results, ledger)]
    if (repeats := len(manifest.retest_seeds)) > 1:
        sentences.append(f"All this was repeated independently, {repeats} times in all.")
    sentences.append("Verdicts rest on the retest alone, and brackets hold 95% intervals.")
    if manifest.exploratory:
        sentences.append("The study was changed after a report, so it is exploratory.")
    return " ".join(sentences)


def notes(results: Results, ledger: Ledger, comparisons: Sequence[Comparison]) -> list[str]:
    manifest = results.manifest
    found = [_confirmations(manifest, ledger)] if manifest.confirmations else []
    found += tuning_sentences.raised(results)
    is_tested = any(row.test for row in comparisons)
    if is_tested and results.is_tuned and len(manifest.retest_seeds) < MIN_REPEATS:
        found.append(
            "One algorithm may just have been luckier in its search. To judge the algorithms "
            f"themselves, set num_studies to {MIN_REPEATS} or more."
        )
    return found + what_would_decide(comparisons)


def _tuning(results: Results, ledger: Ledger) -> list[str]:
    manifest, sentences = results.manifest, list(tuning_sentences.amounts(results))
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
        f"{'The selected point' if results.is_tuned else 'Each'} was then retested: trained "
        f"again on {counted(len(manifest.retest_seeds[0]), kind)}, the same for every algorithm."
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
