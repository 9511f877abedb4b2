import platform

import pytest

from tests.support import python

REFAULTS = """
import os, resource
os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"
import numpy as np
from benchharness.runtime import process_settings

process_settings.tune()
np.ones(10**7)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(10):
    np.ones(10**7)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_large_blocks_are_reused_unless_the_user_has_tuned_malloc():
    tuned, left = (
        int(python("-c", REFAULTS, env=e).stdout) for e in ({}, {"MALLOC_TOP_PAD_": "0"})
    )
    assert tuned < left / 5
