"""On CPU, JAX decomposes matrices with SciPy's LAPACK."""

import functools
from pathlib import Path

import jax


@functools.cache
def use_one_lapack_thread() -> None:
    """Turns off the threads of SciPy's OpenBLAS, for the rest of the process.

    They spin while they wait, and beside JAX's own threads make a decomposition several times
    slower. NumPy's separate copy keeps its threads.
    """
    if jax.default_backend() != "cpu":
        return
    import scipy.linalg  # noqa: F401  Loads the library, so that it can be found.
    import threadpoolctl

    libraries = threadpoolctl.ThreadpoolController().select(internal_api="openblas")
    files = [library["filepath"] for library in libraries.info()]
    not_numpys = [file for file in files if Path(file).parent.name != "numpy.libs"]
    libraries.select(filepath=not_numpys).limit(limits=1)
