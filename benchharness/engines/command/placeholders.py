"""A command's arguments, with `{placeholders}` that are filled after it has been split."""

import dataclasses
import functools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from benchharness.errors import InputError, suggestion

OWN = ("num_train_steps", "num_epochs", "seed", "trial_dir", "hparams_file")
_PLACEHOLDER = re.compile(r"(?<!\$)\{(?P<name>[^\W\d][\w.-]*)(?P<integer>:d)?\}")
_ESCAPED_OR_NOT = re.compile(rf"\{{(?P<escaped>\{{[\w.-]+\}})\}}|{_PLACEHOLDER.pattern}")


@dataclasses.dataclass(frozen=True)
class Template:
    """Braces around anything but a name, as in JSON, are text. So are `${name}` and `{{name}}`."""

    arguments: tuple[str, ...]

    @functools.cached_property
    def names(self) -> set[str]:
        return {match["name"] for match in self._matches}

    @functools.cached_property
    def integers(self) -> set[str]:
        return {match["name"] for match in self._matches if match["integer"]}

    def mentions(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{name}.") for name in self.names)

    def check(self, keys: Collection[str], passed_otherwise: Collection[str]) -> None:
        """`keys` are those of all a trial's hparams."""
        for key in sorted({*keys} & {*OWN}):
            raise InputError(f"the study fills {{{key}}} itself, so no hparam may have that name.")
        for name in sorted(self.names - {*OWN}):
            if not any(f"{key}.".startswith(f"{name}.") for key in keys):
                raise InputError(
                    f"the command has {{{name}}}, which is neither an hparam nor one of "
                    f"{', '.join(OWN)}.{suggestion(name, [*keys, *OWN])} For the text itself, "
                    f"write {{{{{name}}}}}."
                )
        for key in sorted({*keys} - {*passed_otherwise}):
            if not (self.mentions(key) or "hparams_file" in self.names):
                raise InputError(
                    f"the hparam {key} does not reach the command. Put {{{key}}} or "
                    "{hparams_file} in it."
                )

    def filled(self, values: Mapping[str, Any]) -> list[str]:
        """`values` may be nested."""

        def text(match: re.Match[str]) -> str:
            if match["escaped"]:
                return match["escaped"]
            value = functools.reduce(lambda own, part: own[part], match["name"].split("."), values)
            return json.dumps(value) if isinstance(value, dict | tuple | list) else str(value)

        return [_ESCAPED_OR_NOT.sub(text, argument) for argument in self.arguments]

    def partly_filled(self, texts: Mapping[str, str]) -> list[str]:
        """Any other placeholder stays."""
        return [_PLACEHOLDER.sub(lambda m: texts.get(m["name"], m[0]), a) for a in self.arguments]

    @property
    def _matches(self) -> list[re.Match[str]]:
        every = (match for each in self.arguments for match in _ESCAPED_OR_NOT.finditer(each))
        return [match for match in every if match["name"]]
