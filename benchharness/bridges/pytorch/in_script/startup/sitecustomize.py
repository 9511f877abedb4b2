"""Python runs this as it starts, since a trial's PYTHONPATH begins with this folder."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path


def _start() -> None:
    folder = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != folder]
    spec = ModuleSpec("_benchharness_pytorch", None)
    spec.submodule_search_locations = [str(folder.parents[1])]
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(spec.name + ".in_script.beginning").begin()
    # The environment may have a module of this name too.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


_start()
