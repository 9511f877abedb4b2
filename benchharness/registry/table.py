"""`Registry`, which maps names to the functions that build components."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol, get_args

from benchharness.errors import InputError, suggestion
from benchharness.registry import plugins
from benchharness.registry.signature import REQUIRED, Function, Schema, read_schema

Derivation = Callable[[Callable[..., Any]], Callable[..., Any] | None]
Family = Literal["sgd", "adam", "muon", "soap"]


@dataclasses.dataclass(frozen=True)
class Adapted:
    """A component in the harness's own form.

    Attributes:
        build: Takes the harness's arguments, and then the hparams as keyword-only parameters.
        bridge: For an optimizer that cannot run inside the compiled step, its framework.
        takes_any: Whether hparams that are not in the signature are passed on too.
        implicit: The hparams that are positional parameters. Left at its default, such a one is
            not traced, and such a weight decay applies on top of `l2_decay_factor`.
        masks_decay: Whether `decay_mask` covers its weight decay, whatever that is called.
        check: Takes a trial's hparams, a sample of its learning rates and its number of parameter
            groups, and refuses those that the optimizer would not honour.
        suggests: For an optimizer, maps the hparams chosen so far to those that apply unless the
            user sets others.
        default_rate: The default of an optimizer's learning rate, as its signature has it.
    """

    build: Callable[..., Any]
    bridge: str | None = None
    takes_any: bool = False
    implicit: frozenset[str] = frozenset()
    masks_decay: bool = False
    check: Callable[[Mapping[str, Any], Any, int], None] | None = None
    suggests: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    default_rate: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Component:
    """A registered function, with the arguments of its `register` call."""

    name: str
    function: Callable[..., Any]
    suggests: Mapping[str, Any]
    traceable: bool
    adapt: Callable[[Callable[..., Any]], Adapted] = Adapted
    family: Family | None = None
    search: Mapping[str, Any] | None = None
    plugin: str | None = None
    """The module name of the plugin file that registered it."""

    @functools.cached_property
    def adapted(self) -> Adapted:
        return Adapted(self.function) if self.is_built_in else self.adapt(self.function)

    @property
    def bridge(self) -> str | None:
        return self.adapted.bridge

    @functools.cached_property
    def schema(self) -> Schema:
        return read_schema(self.adapted.build)

    @property
    def is_built_in(self) -> bool:
        return _is_built_in(self.function)


@dataclasses.dataclass(frozen=True)
class Library:
    """Another package's components. `find` raises `InputError` for a name that is none of them."""

    names: Callable[[], list[str]]
    find: Callable[[str], Callable[..., Any]]
    adapt: Callable[[Callable[..., Any]], Adapted] | None = None
    traceable: bool = False


class Files(Protocol):
    """Finds components in plugins that do not register them."""

    def find(self, name: str) -> Callable[..., Any] | None: ...

    def module_of(self, name: str) -> str: ...

    def is_traceable(self, function: Callable[..., Any]) -> bool: ...


class Registry:
    """The components of one kind. Built-in ones are imported on the first look-up."""

    def __init__(self, kind: str, plural: str, *builtin_modules: str) -> None:
        self.kind = kind
        self.plural = plural
        self._unloaded = list(builtin_modules)
        self._components: dict[str, Component] = {}
        self._derivations: dict[str, Derivation] = {}
        self._adapt: Callable[[Callable[..., Any]], Adapted] = Adapted
        self._libraries: dict[str, Library] = {}
        self._from_libraries: dict[str, Component] = {}
        self._files: Files | None = None
        self._from_files: dict[tuple[str, Callable[..., Any]], Component] = {}

    def register(
        self,
        name: str,
        *,
        suggests: Mapping[str, Any] | None = None,
        traceable: bool = False,
        family: Family | None = None,
        search: Mapping[str, Any] | None = None,
    ) -> Callable[[Function], Function]:
        """Returns a decorator that registers a function, and leaves it unchanged.

        The function's keyword-only parameters are the component's hparams. Running the same
        definition again, as in a notebook, replaces the earlier one.

        Args:
            name: The name by which users select the component.
            suggests: A model's, dataset's or optimizer's defaults for other hparams.
            traceable: For an optimizer, whether its float hparams may be JAX tracers. Trials that
                differ only in those hparams then share one compiled step.
            family: For an optimizer, the rule of muP that it follows: `sgd`, `adam`, `muon` or
                `soap`. Without one, it is refused under muP.
            search: For an optimizer, the hparams that `search_space: auto` searches besides its
                momenta and weight decay. For an initializer, those that it searches in place of
                its floats. Each has `(low, high)`, a list of values, or a range as in a study file.

        Raises:
            InputError: If a different function already has that name.

        Example:
            >>> @bh.registry.schedules.register("step_decay")
            ... def step_decay(num_steps, *, base_lr: float, period: int = 100):
            ...     return lambda step: base_lr * 0.5 ** (step // period)
            >>> hps = bh.build_hparams(hparam_overrides={"lr_hparams.schedule": "step_decay"})
            >>> hps.lr_hparams.period
            100
        """
        if not isinstance(name, str):
            raise InputError(f'register needs a name: @{self.plural}.register("my_name").')
        if family not in (None, *get_args(Family)):
            families = ", ".join(get_args(Family))
            raise InputError(f"the family of {name} must be one of {families}, not {family!r}.")
        if not isinstance(search, Mapping | None):
            raise InputError(f'search must map hparams of {name} to ranges: {{"power": (0, 1)}}.')

        def add(function: Function) -> Function:
            if not _is_built_in(function):
                self._load_builtins()
            taken = self._components.get(name)
            # Running a definition again, as notebooks do, replaces it.
            if taken and not _same_definition(taken.function, function):
                raise InputError(f"the {self.kind} {name!r} is already registered. Rename yours.")
            plugin = plugins.running_file() or getattr(function, "__module__", None)
            self._components[name] = Component(
                name, function, suggests or {}, traceable, self._adapt, family, search, plugin
            )
            for suffix, derive in self._derivations.items():
                if variant := derive(function):
                    self._components[name + suffix] = Component(name + suffix, variant, {}, False)
            return function

        return add

    def get(self, name: str) -> Callable[..., Any]:
        """Returns the registered function.

        Args:
            name: The name under which the component is registered.

        Raises:
            InputError: If no component has that name.

        Example:
            >>> schedule = bh.registry.schedules.get("polynomial")(100, base_lr=1.0)
            >>> float(schedule(50))
            0.5
        """
        return self.component(name).function

    def hparams(self, name: str) -> dict[str, Any]:
        """Returns a component's hparams with their defaults, or None for one that is required.

        Args:
            name: The name under which the component is registered.

        Raises:
            InputError: If no component has that name.

        Example:
            >>> bh.registry.optimizers.hparams("momentum")
            {'momentum': 0.9, 'weight_decay': 0.0}
        """
        return {
            key: None if hparam.default is REQUIRED else hparam.default
            for key, hparam in self.component(name).schema.items()
        }

    def names(self) -> list[str]:
        """Returns every registered name, sorted, including those of installed plugins.

        Example:
            >>> "adam" in bh.registry.optimizers.names()
            True
        """
        self._load_builtins()
        plugins.load_entry_points()
        return sorted(self._components)

    def component(self, name: str) -> Component:
        """Internal: the `Component` registered under `name`."""
        names = self.names()
        if name not in names and self._files and (function := self._files.find(name)):
            if (key := (name, function)) not in self._from_files:
                traceable = self._files.is_traceable(function)
                plugin = self._files.module_of(name)
                self._from_files[key] = Component(
                    name, function, {}, traceable, self._adapt, plugin=plugin
                )
            return self._from_files[key]
        if name not in names and (library := self._library_of(name)):
            if name not in self._from_libraries:
                self._from_libraries[name] = Component(
                    name, library.find(name), {}, library.traceable, library.adapt or self._adapt
                )
            return self._from_libraries[name]
        if name not in names:
            hint = self._suggestion(name) or " If a plugin defines it, pass --plugin."
            raise InputError(
                f"there is no {self.kind} named {name!r}.{hint} (benchharness list {self.plural})"
            )
        return self._components[name]

    def registered_by(self, module_name: str) -> list[Component]:
        """Internal: the components of one plugin."""
        own = (each for each in self._components.values() if each.plugin == module_name)
        return [each for each in own if not each.is_built_in]

    def look_in_files(self, files: Files) -> None:
        """Internal: a name that is not registered may be that of a plugin's file."""
        self._files = files

    def adapt_with(self, adapt: Callable[[Callable[..., Any]], Adapted]) -> None:
        """Internal: `adapt` brings each component that is not built in into the harness's form."""
        self._adapt = adapt

    def add_library(self, prefix: str, library: Library) -> None:
        """Internal: names that start with `prefix` and a dot are looked up in `library`."""
        self._libraries[prefix] = library

    def library_names(self, prefix: str) -> list[str] | None:
        """Internal: the names in the library `prefix`, or None if there is no such library."""
        self._load_builtins()
        return self._libraries[prefix].names() if prefix in self._libraries else None

    def libraries(self) -> list[str]:
        """Internal: the prefixes of the libraries."""
        self._load_builtins()
        return sorted(self._libraries)

    def _library_of(self, name: str) -> Library | None:
        found = (library for at, library in self._libraries.items() if name.startswith(f"{at}."))
        return next(found, None)

    def add_variants(self, suffix: str, derive: Derivation) -> None:
        """Internal: for each NAME registered from now on, also registers NAME + `suffix`.

        The variant is `derive(function)`. If that returns None, there is no variant.
        """
        self._derivations[suffix] = derive

    def _suggestion(self, name: str) -> str:
        """Prefers the name in a docstring to a near spelling: AdamW is `adam`, not `nadamw`."""
        for key, component in self._components.items():
            if (component.function.__doc__ or "").casefold().startswith(f"{name} (".casefold()):
                return f" Did you mean {key}?"
        in_optax = self.library_names("optax") or []  # Listing others would import them.
        exact = [full for full in in_optax if full.rpartition(".")[2] == name.casefold()]
        if exact and name.casefold() not in self._components:
            return f" Did you mean {exact[0]}?"
        return suggestion(name, in_optax if "." in name else self._components)

    def _load_builtins(self) -> None:
        for name in list(self._unloaded):
            module = importlib.import_module(name)
            for child in pkgutil.walk_packages(getattr(module, "__path__", []), f"{name}."):
                importlib.import_module(child.name)
        self._unloaded.clear()


def _is_built_in(function: Callable[..., Any]) -> bool:
    return getattr(function, "__module__", "").startswith("benchharness.")


def _same_definition(old: Callable[..., Any], new: Callable[..., Any]) -> bool:
    if old is new:
        return True
    if inspect.isclass(old) and inspect.isclass(new):
        return (old.__module__, old.__qualname__) == (new.__module__, new.__qualname__)
    if not (inspect.isfunction(old) and inspect.isfunction(new)):
        return False
    same_place = old.__module__ == new.__module__ or (
        old.__code__.co_filename == new.__code__.co_filename
    )
    return same_place and old.__qualname__ == new.__qualname__
