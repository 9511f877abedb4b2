import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import benchharness as bh
from tests.datasets.text.test_tokens import all_tokens
from tests.datasets.written_data import load, write

DOCUMENTS = [f'Story {i}: "naïve" 数\u2028😀\nThe end. ' * (i % 4 + 1) for i in range(30)]
PACKERS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress}


def json_lines(texts, column="text"):
    records = ({"id": i, column: text} for i, text in enumerate(texts))
    return "".join(json.dumps(r, ensure_ascii=r["id"] % 2 == 0) + "\n" for r in records).encode()


def parquet(texts, column="text", **options):
    file = io.BytesIO()
    table = pa.table({"id": range(len(texts)), column: texts})
    pq.write_table(table, file, row_group_size=7, **options)
    return file.getvalue()


def as_bytes(documents):
    return list(b"\xff".join(text.encode() for text in documents))


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize(("suffix", "save"), [(".jsonl", json_lines), (".parquet", parquet)])
def test_documents_have_an_end_token_between_them(tmp_path, suffix, save, packing):
    parts = {"train-0": [None, *DOCUMENTS[:9], ""], "train-1": DOCUMENTS[9:20]}
    for name, texts in (parts | {"validation-0": DOCUMENTS[20:]}).items():
        write(tmp_path / f"{name}{suffix}{packing}", PACKERS[packing](save(texts, "body")))
    write(tmp_path / "README.txt", b"These are stories.")
    dataset = load("text", tmp_path, text_column="body")
    assert all_tokens(dataset, "train") == as_bytes(DOCUMENTS[:20])
    assert all_tokens(dataset, "valid") == as_bytes(DOCUMENTS[20:])
    assert dataset.spec.vocab_sizes == (256,)


def test_compressed_text_is_the_same_data_as_plain_text(tmp_path):
    for packing, pack in PACKERS.items():
        for name, text in zip(("train", "val", "test"), DOCUMENTS, strict=False):
            write(tmp_path / f"as{packing}" / f"{name}.txt{packing}", pack(text.encode()))
    datasets = [load("text", folder) for folder in tmp_path.iterdir()]
    assert len({dataset.fingerprint for dataset in datasets}) == 1
    assert all_tokens(datasets[0], "test") == list(DOCUMENTS[2].encode())


def test_another_column_is_not_served_from_the_cache(tmp_path):
    path = write(tmp_path / "a.jsonl", b'{"a": "%s", "b": "%s"}' % (b"x" * 40, b"y" * 40))
    assert [set(all_tokens(load("text", path, text_column=c))) for c in "ab"] == [{120}, {121}]


def test_a_file_of_another_kind_is_pointed_out_and_a_packed_copy_is_not_read(tmp_path):
    write(tmp_path / "a.jsonl", json_lines(DOCUMENTS))
    write(tmp_path / "a.jsonl.gz", gzip.compress(json_lines(DOCUMENTS)))
    assert all_tokens(load("text", tmp_path)) == as_bytes(DOCUMENTS)
    write(tmp_path / "b.txt", b"x" * 50)
    with pytest.warns(UserWarning, match=r"a\.jsonl is not read"):
        assert all_tokens(load("text", tmp_path)) == list(b"x" * 50)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json_lines(DOCUMENTS)[:-9], r"a\.jsonl, line 30 is not JSON"),
        ("a.jsonl", b"[" * 100_000, "line 1 is not JSON"),
        ("a.jsonl", b'\n["a"]', "line 2 must be an object"),
        ("a.jsonl", json_lines(DOCUMENTS, "Text"), "Set text_column. Did you mean Text?"),
        ("a.jsonl", json_lines(["a", [1, 2]]), "line 2: text must be text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: text has half of a surrogate pair"),
        ("a.jsonl", b"\n", r"a\.jsonl is empty"),
        ("a.jsonl", json_lines([None, ""]), "too short"),
        ("a.jsonl.xz", lzma.compress(json_lines(DOCUMENTS))[:-30], "is damaged"),
        ("a.parquet", parquet(DOCUMENTS)[:-30], "is damaged, or is not Parquet"),
        ("a.parquet", parquet(DOCUMENTS, "body"), r"no 'text', only \['id', 'body'\]"),
        ("a.parquet", parquet([1, 2]), "row 1: text must be text"),
        ("a.txt.xz", lzma.compress(b"a" * 11_000_000, preset=0), "over 100 times its size"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    with pytest.raises(bh.InputError, match=message):
        load("text", write(tmp_path / name, content))


def test_joined_xz_files_are_not_cut_short_at_a_damaged_one(tmp_path):
    first = lzma.compress(json_lines(DOCUMENTS))
    second = lzma.compress(json_lines([random.Random(0).randbytes(20_000).hex()]))
    with pytest.raises(bh.InputError, match=r"a\.jsonl\.xz is damaged"):
        load("text", write(tmp_path / "a.jsonl.xz", first + b"?" + second[1:]))


def test_two_columns_of_text_under_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([DOCUMENTS, DOCUMENTS], ["text", "text"]), tmp_path / "a.parquet")
    with pytest.raises(bh.InputError, match="two columns named text"):
        load("text", tmp_path / "a.parquet")


def test_a_json_file_is_not_taken_for_plain_text(tmp_path):
    with pytest.raises(bh.InputError, match=r"JSON syntax\. Name it \.jsonl"):
        load("text", write(tmp_path / "a.json", json_lines(DOCUMENTS)))
