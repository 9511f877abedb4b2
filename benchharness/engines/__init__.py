"""How a trial runs. A study knows only `protocol.py`."""
