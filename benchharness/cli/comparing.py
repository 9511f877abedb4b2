"""The command that takes optimizers to their speed-ups."""

import functools
from pathlib import Path

from benchharness.cli import studies, trials
from benchharness.cli.flags import JSON, Flag, Flags, command
from benchharness.formats.locations import PathOrBucket

_NOT_OF_A_WORKLOAD = {
    *("dry_run", "experiment_dir", "worker_id", "tracker", "allow_code_change", "num_train_steps"),
    *("coordinator_address", "num_processes", "process_id", "distributed", "max_train_secs"),
    *("model", "dataset", "loss", "eval_frequency", "eval_train_num_batches"),
}
_KEYWORDS = (
    Flag("baseline", "What they are measured against: a name or a file. Default: adamw."),
    Flag("tune", "KEY=LOW:HIGH: also search this hparam. Repeatable.", tuple[str, ...]),
    Flag("fix", 'JSON of the candidates\' hparams that are not searched, as {"beta1": 0.9}.', JSON),
    Flag(
        "ablate",
        "KEY=VALUE: also tune the candidates with this change, and test it. Repeatable.",
        tuple[str, ...],
    ),
    Flag("target_metric", "The column to tune on. Default: valid/ce_loss."),
    Flag("num_trials", "The tuning trials of each search. Default: 31.", int),
    Flag("num_studies", "Independent repeats of all the tuning. Default: 4.", int),
    Flag("num_seeds", "Retest runs of each selected point. Default: 8.", int),
    Flag("seed", "Determines all points and trials. Default: 0.", int),
    Flag("model", "Without a model, dataset or hparam_file, it is a small language model."),
    Flag("dataset", "For that model, the text in data_dir, or else Python's own source."),
    Flag("num_train_steps", "The candidates' budget. Default: as in train, or 120 for it.", int),
    Flag("eval_frequency", "Steps between reports. Default: only at the end.", int),
    Flag("eval_train_num_batches", "Batches of train to evaluate on. Default: 0.", int),
    Flag("loss", r"A loss's name. For a command, a pattern that finds it, as 'val loss (\S+)'."),
    Flag("workdir", "Where a command runs. Default: here.", Path),
    Flag("depends_on", "A file or folder that a command reads. Repeatable.", tuple[str, ...]),
    Flag("steps_per_epoch", "For a command that takes {num_epochs}.", int),
    Flag("timeout_secs", "A command's trial that takes longer has crashed.", float),
    *(
        flag
        for flag in trials.train.flags
        if flag.name not in _NOT_OF_A_WORKLOAD and not flag.name.startswith("early_stopping")
    ),
    *studies.SWEEP_OPTIONS,
)


@command(
    "compare CANDIDATE... [FLAGS] [-- COMMAND]",
    "Measure the speed-up of optimizers, given as names or files, over a tuned AdamW",
    Flag("experiment_dir", "The study's directory. Default: a folder in runs/.", PathOrBucket),
    Flag("dry_run", "Print the plan and its cost, and do nothing else.", bool),
    *_KEYWORDS,
)
def compare(flags: Flags, *candidates: str) -> int:
    from benchharness.cli.study_progress import StudyProgress
    from benchharness.comparing.running import run_comparison

    keywords = flags.given(*(flag.name for flag in _KEYWORDS))
    if flags.trailing is not None:
        keywords["command"] = flags.trailing
    else:
        from benchharness.runtime import process_settings

        process_settings.tune()
        if flags["executor"] == "slurm":
            process_settings.use_only_cpu()
    with StudyProgress() as monitor:
        about = flags["experiment_dir"], bool(flags["dry_run"]), keywords, monitor
        found = run_comparison(candidates, *about, functools.partial(print, flush=True))
    return studies.exit_code(found.outcome) if found.outcome else 0
