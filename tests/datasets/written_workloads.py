"""Small tables, click logs and molecule files, and the ways in which people save them."""

import csv
import gzip
import io

import numpy as np

SMILES = ["C", "CCO", "c1ccccc1", "CC(=O)O", "C[C@H](N)C(=O)O", "[Na+].[O-]", "C/C=C/C", "CCCCCCN"]


def click_rows(count=60, seed=0):
    rng = np.random.default_rng(seed)

    def maybe(text):
        return text if rng.random() < 0.8 else ""

    return [
        [
            str(rng.integers(2)),
            *(maybe(str(rng.integers(-2, 5000))) for _ in range(13)),
            *(maybe(rng.bytes(4).hex()) for _ in range(26)),
        ]
        for _ in range(count)
    ]


def molecule_rows(count=40):
    rows = [
        [SMILES[i % 8] + "C" * (i // 8), str(i % 2), ["0", "1", ""][i % 3]] for i in range(count)
    ]
    return [["smiles", "toxic", "soluble"], *rows]


def as_text(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def with_decimal_commas(rows):
    def is_number(cell):
        return cell.replace(".", "").lstrip("-").isdigit()

    return [[cell.replace(".", ",") if is_number(cell) else cell for cell in row] for row in rows]


SAVED_AS = {
    "semicolons and decimal commas": lambda rows: as_text(with_decimal_commas(rows), ";").encode(),
    "quoted decimal commas": lambda rows: as_text(with_decimal_commas(rows)).encode(),
    "tabs in UTF-16": lambda rows: as_text(rows, "\t").encode("utf-16"),
    "BOM and CRLF": lambda rows: as_text(rows, lineterminator="\r\n").encode("utf-8-sig"),
    "all quoted": lambda rows: as_text(rows, quoting=csv.QUOTE_ALL).encode(),
    "spaces": lambda rows: as_text(rows).replace(",", " , ").encode(),
    "blank rows": lambda rows: as_text([[], *rows[:3], [""] * 3, [], *rows[3:], []]).encode(),
    "title": lambda rows: as_text([["Résultats, 2026", "", ""], [], *rows]).encode("cp1252"),
    "sep line": lambda rows: ("sep=|\n" + as_text(rows, "|")).encode(),
    "upper-case header": lambda rows: as_text([map(str.upper, rows[0]), *rows[1:]]).encode(),
    "empty last column": lambda rows: as_text([[*row, ""] for row in rows]).encode(),
    "repeated header": lambda rows: as_text([*rows[:5], rows[0], *rows[5:]]).encode(),
    "columns reversed": lambda rows: as_text([row[::-1] for row in rows]).encode(),
    "gzipped": lambda rows: gzip.compress(as_text(rows).encode()),
}
"""Each takes rows whose first is a header."""


def contents(dataset):
    """Everything that training can see of a dataset."""
    splits = dataset.splits.items()
    return dataset.spec, {name: split.read(np.arange(len(split)), None) for name, split in splits}
