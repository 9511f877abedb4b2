"""Checks the trials of a command, gives each its identity, and runs it."""

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from benchharness.bridges.file_names import split_name
from benchharness.engines.auto.draft import OPT, settle
from benchharness.engines.command import optimizers, sources, survey
from benchharness.engines.command.keys import KEYS, Options, read_keys
from benchharness.engines.command.rates import rates_of
from benchharness.engines.command.swapping import SwapDraft, is_for_the_swap
from benchharness.engines.command.trial import CommandTrial
from benchharness.engines.protocol import Engine, Tensors, Trial
from benchharness.engines.recording import WorkloadError, recording
from benchharness.errors import InputError
from benchharness.hyperparameters.merging import flatten
from benchharness.hyperparameters.values import convert
from benchharness.plan.entries import Algorithm, EngineSettings, Setting, Workload
from benchharness.plan.fields import at, relative_to
from benchharness.plan.identity import DataSizes, TrialSpec
from benchharness.plan.manifest import AS_IT_IS
from benchharness.plan.spaces import Auto, Hparams, Space, joined
from benchharness.results.formatting import join_some
from benchharness.runtime.monitor import Monitor
from benchharness.storage.trial import TrialDirectory

_REVISION = 1


class CommandEngine(Engine):
    keys = KEYS
    runs_commands = True
    _roles: Tensors | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any], key: str, base: Path) -> EngineSettings:
        return read_keys(given, key, base)

    @classmethod
    def default_metric(cls, given: Mapping[str, Any]) -> str:
        read = given.get("read")
        return next(iter(read)) if isinstance(read, Mapping) and len(read) == 1 else "valid/loss"

    @classmethod
    def references(cls, workload: Workload, algorithms: Sequence[Algorithm]) -> list[Algorithm]:
        """The script as it is, if its optimizer is swapped and its command needs no algorithm's."""
        options, named = workload.options, [_named(workload, each) for each in algorithms]
        for algorithm in named:
            if parts := split_name(str(algorithm.hparams.get("optimizer"))):
                relative_to(options.base, parts[0], f"{algorithm.key}.optimizer")  # To be kept.
        own = (key for each in named for key in (*each.hparams, *each.written_space.keys))
        needs_more = any(options.template.mentions(k) and k not in workload.hparams for k in own)
        modes = {_mode(workload, workload.hparams | each.hparams) for each in named}
        if needs_more or "swap" not in modes or "watch" in modes:
            return []
        return [Algorithm(AS_IT_IS, f"the {AS_IT_IS}", {"optimizer": optimizers.OWN}, Space(), "")]

    @classmethod
    @contextlib.contextmanager
    def session(cls, monitor: Monitor, owns_process: bool) -> Iterator[None]:
        survey.ANSWERS.clear()
        sources.snapshot.cache_clear()
        yield

    def settings(
        self, algorithms: Sequence[Algorithm], rivals: Sequence[Algorithm]
    ) -> list[Setting]:
        workload = self.workload
        with at(workload.key):
            self._check_command()
        own, others = ([_named(workload, a) for a in group] for group in (algorithms, rivals))
        swapped, swapped_rivals = (
            [each for each in group if _mode(workload, workload.hparams | each.hparams) == "swap"]
            for group in (own, others)
        )
        settings = {}
        for algorithm in own:
            with at(self.place_of(algorithm)):
                settings[algorithm.name] = self._as_written(
                    algorithm, bool(swapped + swapped_rivals)
                )
        if swapped:
            with contextlib.ExitStack() as resources:
                asked = self._survey(settings[swapped[0].name], resources)
                with at(workload.key):
                    model = asked.ask("model")
                draft_of = functools.partial(SwapDraft, workload, survey=asked)
                found = settle(draft_of, swapped, swapped_rivals, self.place_of)
            self._roles = model["name"], model["tensors"]
            settings |= {each.name: own for each, own in zip(swapped, found, strict=True)}
        return list(settings.values())

    def tensors(self) -> Tensors | None:
        return self._roles

    def data_sizes(self) -> DataSizes:
        steps_per_epoch = Fraction(self._options.steps_per_epoch or 0)
        return DataSizes(_batch_size(self.workload.hparams), 0, steps_per_epoch)

    def complete(self, fixed: Hparams, point: Hparams) -> Hparams:
        integers = {key for key in point if key.startswith(OPT) and type(fixed.get(key)) is int}
        return joined(fixed, point, integers | self._options.template.integers)

    def resolve(self, hparams: Hparams) -> TrialSpec:
        options, steps = self._options, self._options.num_train_steps
        if _mode(self.workload, hparams) == "swap":
            rates_of(hparams["lr_hparams"], steps, options.steps_per_epoch)
        return TrialSpec(
            hparams=hparams,
            num_steps=steps,
            examples_per_step=_batch_size(hparams) or 1,
            options={
                "command": options.template.arguments,
                "read": options.read,
                "rows_at": self.workload.target.metric,
                "steps_per_epoch": options.steps_per_epoch,
                "max_train_secs": self.workload.max_train_secs,
            },
            fingerprint=self._snapshot(hparams).fingerprint,
            revision=_REVISION,
        )

    def check_reuse(self, folder: Path, spec: TrialSpec, is_first: bool) -> None:
        if self.former_code(folder, spec) and not self.preferences.allow_code_change:
            raise InputError(
                f"{folder} ran before the command's code changed. Put back what it had, use "
                "another directory, or pass --allow_code_change."
            )

    def former_code(self, folder: Path, spec: TrialSpec) -> str:
        code = TrialDirectory(folder).read_metadata().get("command_code", "")
        return "" if code == spec.fingerprint["code"] else code

    def run(self, trials: Sequence[Trial], monitor: Monitor) -> None:
        for trial in trials:
            with recording(trial.folder, trial.spec):
                self._check_unchanged(trial.spec)
                self._trial(trial).run(monitor, self._check_unchanged)

    def rehearse(self, trials: Sequence[Trial]) -> None:
        """A script may not evaluate in so short a run, so only its refusals count."""
        for trial in trials:
            with recording(trial.folder, trial.spec):
                self._trial(trial).run(Monitor(), None)

    @property
    def _options(self) -> Options:
        return self.workload.options

    def _trial(self, trial: Trial) -> CommandTrial:
        options, hparams, steps = self._options, trial.spec.hparams, trial.spec.num_steps
        mode, rates = _mode(self.workload, hparams), b""
        is_given_seed = options.template.names & {"seed", "hparams_file"}
        instructions = {
            "mode": mode,
            "num_steps": steps,
            "seed": hparams["rng_seed"],
            "shifts_seeds": mode != "plain" or not is_given_seed,
        }
        if mode == "swap":
            rates = rates_of(hparams["lr_hparams"], steps, options.steps_per_epoch)
            own = {k: v for k, v in hparams.items() if not options.template.mentions(k)}
            instructions["hparams"] = {"opt_hparams": {}} | own
            instructions["optimizer"] = optimizers.locate(hparams["optimizer"], options.base)
            # On the script's own schedule, its one step too many is taken as the script would.
            instructions["most_steps"] = steps + (not rates and not options.steps_per_epoch)
        return CommandTrial(self.workload, trial, instructions, rates)

    def _check_command(self) -> None:
        options, cell = self._options, self.workload.cell
        if not options.workdir.is_dir():
            raise InputError(f"its workdir {options.workdir} is not a folder.")
        program = options.template.arguments[0]
        if "{" not in program and not shutil.which(
            options.workdir / program if "/" in program else program
        ):
            hint = " No shell runs it, so write `env` before a variable." * ("=" in program)
            raise InputError(
                f"its command begins with {program}, which is no program that can run.{hint}"
            )
        if options.read:
            self.workload.target.check_is_among(list(options.read))
        if cell and cell.budget and not options.template.names & {"num_train_steps", "num_epochs"}:
            raise InputError("its command must have {num_train_steps}, since it runs at budgets.")

    def _as_written(self, algorithm: Algorithm, has_swaps: bool) -> Setting:
        """Checks that the hparams and the placeholders go together."""
        workload, template, space = self.workload, self._options.template, algorithm.written_space
        mode = _mode(workload, workload.hparams | algorithm.hparams)
        shared = dict(workload.hparams)
        if mode != "swap":
            if isinstance(algorithm.space, Auto):
                raise InputError(
                    "`auto` is for an optimizer that the harness swaps in. Name one, as in "
                    "hparam_overrides: {optimizer: adamw}, or give a search_space, or `none`."
                )
            if self._options.num_train_steps % (self._options.steps_per_epoch or 1):
                raise InputError(
                    "it trains whole epochs, so its steps must be a multiple of steps_per_epoch."
                )
            for key in list(shared) if has_swaps else ():
                if is_for_the_swap(key) and not template.mentions(key):
                    del shared[key]
        if "optimizer" in space.keys and not template.names & {"optimizer", "hparams_file"}:
            raise InputError("it searches `optimizer`. Make each an algorithm of its own.")
        workload.check_leaves_alone(algorithm, space.keys)
        fixed = shared | algorithm.hparams
        if mode == "swap":
            optimizers.locate(convert(fixed["optimizer"], str, "optimizer"), self._options.base)
            for key in sorted({*fixed, *space.keys}):
                if key.startswith((OPT, "lr_hparams.")) and template.mentions(key):
                    raise InputError(
                        f"{key} goes to the swapped optimizer, so it is no placeholder."
                    )
        for point in space.extremes():
            given = {*fixed, *point}
            taken = (
                filter(is_for_the_swap, given)
                if mode == "swap"
                else ["optimizer"] * (mode == "watch")
            )
            template.check(given, list(taken))
        return Setting({k: v for k, v in fixed.items() if k not in space.dimensions}, space)

    def _survey(self, setting: Setting, resources: contextlib.ExitStack) -> survey.Survey:
        point = {k: v for k, v in setting.space.extremes()[0].items() if not is_for_the_swap(k)}
        given = flatten(self.complete(setting.fixed, point))
        is_needed = self._options.template.mentions
        own = {
            k: v
            for k, v in given.items()
            if not is_for_the_swap(k) or is_needed(k) or k == "param_roles"
        }
        subject = [self.workload.family, own]
        return survey.Survey(self.workload, self.complete(own, {}), subject, resources)

    def _snapshot(self, hparams: Mapping[str, Any]) -> sources.Snapshot:
        options = self._options
        texts = {key: value for key, value in flatten(hparams).items() if isinstance(value, str)}
        arguments = options.template.partly_filled(texts)
        if _mode(self.workload, hparams) == "swap":
            arguments += filter(None, [optimizers.locate(texts["optimizer"], options.base)["file"]])
        return sources.snapshot(tuple(arguments), options.workdir, options.depends_on)

    def _check_unchanged(self, spec: TrialSpec) -> None:
        snapshot = self._snapshot(spec.hparams)
        is_as_planned = snapshot.fingerprint == spec.fingerprint  # This may be another process.
        if changed := snapshot.changed() or ["a file of the command"] * (not is_as_planned):
            raise WorkloadError(
                f"{join_some(changed)} changed while the study ran, so its trials would not be "
                "alike. Put it back. If the command writes it, name a place in {trial_dir} instead."
            )


def _batch_size(hparams: Mapping[str, Any]) -> int:
    size = hparams.get("batch_size")
    return size if type(size) is int and size > 0 else 0


def _mode(workload: Workload, hparams: Mapping[str, Any]) -> str:
    """`swap`; `watch`, for the script's own optimizer with its steps counted; or `plain`."""
    if hparams.get("optimizer") is None or "optimizer" in workload.options.template.names:
        return "plain"
    return "watch" if hparams["optimizer"] == optimizers.OWN else "swap"


def _named(workload: Workload, algorithm: Algorithm) -> Algorithm:
    """One that is called after an optimizer runs it, unless it tells the command what to run."""
    template, own = workload.options.template, {*algorithm.hparams, *algorithm.written_space.keys}
    speaks = any(template.mentions(key) or not is_for_the_swap(key) for key in own)
    is_named = optimizers.is_optimizer_name(algorithm.label)
    is_open = isinstance(algorithm.space, Auto) and "optimizer" not in workload.hparams
    if (
        "optimizer" in own
        or "optimizer" in template.names
        or speaks
        or not (is_named or (is_open and algorithm.is_listed))
    ):
        return algorithm
    return dataclasses.replace(
        algorithm, hparams=algorithm.hparams | {"optimizer": algorithm.label}
    )
