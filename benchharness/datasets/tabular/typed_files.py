"""Reads the columns of a Parquet or .npz file, which have types of their own."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchharness.errors import InputError
from benchharness.formats.arrow import as_strings


def read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except Exception as error:  # The archive, its codecs and each array's header have their own.
        raise InputError(f"cannot read {path} as arrays, without unpickling: {error}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path} is not an .npz file. Save a spreadsheet as CSV.")
    lengths = {name: array.shape[:1] for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or () in lengths.values():
        raise InputError(f"the arrays of {path} must have one length, not {lengths}.")
    return arrays


def read_parquet(path: Path) -> dict[str, np.ndarray]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, page_checksum_verification=True)
        table = file.read()
        table.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None
    if table.num_rows != file.metadata.num_rows:
        raise InputError(f"{path} is damaged: it does not have the rows that it declares.")
    arrays = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if name.startswith("__index_level_"):  # Written by pandas.
            continue
        if name in arrays:
            raise InputError(f"{path} has two columns named {name}.")
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            arrays[name] = as_strings(pc.utf8_trim_whitespace(column.cast(kind).fill_null("")))
            continue
        try:
            arrays[name] = column.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            arrays[name] = np.empty(len(column), np.void)
    return arrays


def as_floats_or_text(array: np.ndarray, path: Path, name: str) -> np.ndarray:
    if array.dtype.kind in "biuf":
        return array.astype(np.float64 if array.ndim == 1 else np.float32)
    if array.dtype == object:
        return array
    if array.dtype.kind in "SU" and array.ndim == 1:
        if array.dtype.kind == "S":
            array = np.strings.decode(array, "utf-8", "backslashreplace")
        return np.strings.strip(array).astype(object)
    raise InputError(f"{name} in {path} is neither numbers nor text. List it in ignore_columns.")
