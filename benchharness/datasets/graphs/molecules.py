"""The user's own molecules: a table of SMILES and binary labels."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.split_names import describe_origin
from benchharness.datasets.graphs.packing import (
    ATOM_VOCAB_SIZES,
    BOND_VOCAB_SIZES,
    SUGGESTIONS,
    Graph,
    JoinedGraphs,
    graph_dataset,
)
from benchharness.datasets.tabular.cells import binary_label, is_missing
from benchharness.errors import InputError, import_extra
from benchharness.formats.arrow import as_strings
from benchharness.formats.sheets import Sheet, column_key, read_data_sheet
from benchharness.hyperparameters.bounds import Positive
from benchharness.registry import datasets

_CHIRALITIES = ["CHI_UNSPECIFIED", "CHI_TETRAHEDRAL_CW", "CHI_TETRAHEDRAL_CCW", "CHI_OTHER"]
_HYBRIDIZATIONS = ["SP", "SP2", "SP3", "SP3D", "SP3D2"]
_BOND_TYPES = ["SINGLE", "DOUBLE", "TRIPLE", "AROMATIC"]
_STEREO = ["STEREONONE", "STEREOZ", "STEREOE", "STEREOCIS", "STEREOTRANS"]


@datasets.register("molecules", suggests=SUGGESTIONS)
def molecules(
    location: Location,
    *,
    smiles_column: str = "smiles",
    label_columns: tuple[str, ...] | None = None,
    max_nodes_multiplier: Positive | None = None,
    max_edges_multiplier: Positive | None = None,
) -> Dataset:
    """Without `label_columns`, each column of binary labels is a task. Empty means unknown."""
    path = location.existing("molecules", "a CSV file with a column of SMILES and some of labels")
    sheet = read_data_sheet(path, smiles_column, "smiles_column")
    sheet.columns.update({name: as_strings(cells) for name, cells in sheet.columns.items()})
    smiles_column = sheet.find(smiles_column, "smiles_column")
    if label_columns:
        tasks = [sheet.find(name, "label_columns") for name in label_columns]
    else:
        tasks = sorted(_guess_tasks(sheet, smiles_column), key=column_key)
    labels = np.array([_labels(sheet, task) for task in tasks], np.float32).T
    graphs = list(map(_graph, _parse(sheet.columns[smiles_column]), labels))
    failed = [line for line, graph in zip(sheet.lines, graphs, strict=True) if graph is None]
    if len(failed) == len(graphs):
        raise InputError(f"RDKit can parse nothing in the column {smiles_column} of {path}.")
    if failed:
        more = " and more" if len(failed) > 10 else ""
        warnings.warn(
            f"{len(failed)} of the {len(graphs)} molecules in {path} cannot be parsed and are left "
            f"out: lines {', '.join(map(str, failed[:10]))}{more}."
        )
    table = JoinedGraphs.of(graph for graph in graphs if graph is not None)
    dataset = graph_dataset({"train": table}, max_nodes_multiplier, max_edges_multiplier)
    return dataclasses.replace(dataset, origin=describe_origin({"train": path}, ["valid", "test"]))


def _guess_tasks(sheet: Sheet, smiles_column: str) -> list[str]:
    """Takes each column that is mostly labels, so that a typo in it becomes an error."""
    others = [name for name in sheet.columns if name != smiles_column]
    tasks = []
    for name in others:
        filled = [cell for cell in sheet.columns[name] if not is_missing(cell)]
        if 2 * sum(binary_label(cell) is not None for cell in filled) > len(filled):
            tasks.append(name)
    ignored = ", ".join(name for name in others if name not in tasks)
    if not tasks:
        raise InputError(
            f"{sheet.path} has no column of binary labels, such as 0 and 1, among: {ignored}."
        )
    if ignored:
        message = (
            f"these columns of {sheet.path} are not binary labels, and are not used: {ignored}."
        )
        warnings.warn(message)
    return tasks


def _labels(sheet: Sheet, task: str) -> list[float | None]:
    labels = [binary_label(cell) for cell in sheet.columns[task]]
    cause = "is not a binary label. Use 0, 1, or an empty cell, or list the tasks in label_columns."
    sheet.refuse(task, np.array([label is None for label in labels]), "{cell!r:.40} " + cause)
    return labels


def _parse(smiles: np.ndarray) -> list[Any]:
    import_extra("rdkit", "the dataset molecules", "chem")
    from rdkit import Chem, rdBase

    with rdBase.BlockLogs():
        return [Chem.MolFromSmiles(text) for text in smiles]


def _graph(molecule: Any, labels: np.ndarray) -> Graph | None:
    if molecule is None or not molecule.GetNumAtoms():
        return None
    atoms = [
        (
            atom.GetAtomicNum() - 1,
            _index_in(atom.GetChiralTag(), _CHIRALITIES),
            atom.GetTotalDegree(),
            atom.GetFormalCharge() + 5,
            atom.GetTotalNumHs(),
            atom.GetNumRadicalElectrons(),
            _index_in(atom.GetHybridization(), _HYBRIDIZATIONS),
            atom.GetIsAromatic(),
            atom.IsInRing(),
        )
        for atom in molecule.GetAtoms()
    ]
    bonds = list(molecule.GetBonds())
    bond_features = [
        (
            _index_in(b.GetBondType(), _BOND_TYPES),
            _index_in(b.GetStereo(), _STEREO),
            b.GetIsConjugated(),
        )
        for b in bonds
    ]
    ends = np.array([(b.GetBeginAtomIdx(), b.GetEndAtomIdx()) for b in bonds], np.int32)
    nodes, edges = _clamped(atoms, ATOM_VOCAB_SIZES), _clamped(bond_features, BOND_VOCAB_SIZES)
    return Graph(nodes, edges, ends.reshape(-1, 2), labels)


def _index_in(value: Any, names: list[str]) -> int:
    return names.index(value.name) if value.name in names else -1


def _clamped(rows: list[Any], vocab_sizes: tuple[int, ...]) -> np.ndarray:
    """Maps values outside a feature's range to its last value."""
    values, last = np.array(rows, int).reshape(-1, len(vocab_sizes)), np.array(vocab_sizes) - 1
    return np.where((values < 0) | (values > last), last, values).astype(np.uint8)
