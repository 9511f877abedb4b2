"""`python -m benchharness COMMAND` is `benchharness COMMAND`."""

from benchharness.cli.app import main

if __name__ == "__main__":
    main()
