"""`python -m benchharness.main FLAGS` is `benchharness train FLAGS`."""

import sys

from benchharness.cli.app import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
