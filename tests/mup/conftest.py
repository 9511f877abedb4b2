import pytest


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("mup") / "text.txt"
    path.write_text(" ".join(f"{n} squared is {n * n}." for n in range(300)))
    return path
