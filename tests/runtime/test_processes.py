import jax
import pytest

from benchharness.runtime import processes


@pytest.mark.parametrize(
    ("error", "cause"),
    [(MemoryError(), "MemoryError: "), (RuntimeError("first\nsecond"), "RuntimeError: first")],
)
def test_an_unexpected_error_ends_the_process_at_once(monkeypatch, capsys, error, cause):
    codes = []
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(processes.os, "_exit", codes.append)
    with processes.ending_if_a_peer_is_lost():
        raise error
    assert codes == [1]
    assert capsys.readouterr().err == (
        f"error: this process or another failed ({cause}). Run the same commands again to resume.\n"
    )
