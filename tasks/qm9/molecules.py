"""Molecules and their properties, in the units that the literature reports."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torch_geometric.data import Data
from torch_geometric.datasets.qm9 import HAR2EV, atomrefs

ELEMENTS = {"H": 1, "C": 6, "N": 7, "O": 8, "F": 9}

Target = Literal["mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "u0", "u298", "h298", "g298", "cv"]
#: In the order of the files' columns.
UNITS = {
    "mu": "D",
    "alpha": "bohr3",
    **dict.fromkeys(("homo", "lumo", "gap"), "meV"),
    "r2": "bohr2",
    **dict.fromkeys(("zpve", "u0", "u298", "h298", "g298"), "meV"),
    "cv": "cal_per_mol_K",
}
#: ``(properties,)``: from the publisher's units, in which energies are in hartree, to ``UNITS``.
SCALE = np.array([1000 * HAR2EV if unit == "meV" else 1.0 for unit in UNITS.values()])
#: ``(elements, properties)`` in meV: a free atom's share of the four total energies.
FREE_ATOMS = 1000 * np.array([atomrefs.get(column, [0.0] * len(ELEMENTS)) for column in range(len(UNITS))]).T


class Molecule(NamedTuple):
    """As the publisher gives it: atomic numbers, x, y and z of each atom in turn in ångström, and the properties."""

    number: int
    atoms: Sequence[int]
    coordinates: Sequence[float]
    properties: Sequence[float]


class Molecules(Dataset[tuple[Data, Tensor]]):
    """Each item is a graph with ``pos`` and ``z``, and its properties. Total energies become atomisation energies.

    They are kept in a few flat tensors, which take a fraction of the memory of as many graphs.
    """

    def __init__(self, molecules: Iterable[Molecule]) -> None:
        numbers, sizes, atoms, coordinates, properties = array("q"), array("q"), array("b"), array("f"), array("d")
        for molecule in molecules:
            numbers.append(molecule.number)
            sizes.append(len(molecule.atoms))
            atoms.extend(molecule.atoms)
            coordinates.extend(molecule.coordinates)
            properties.extend(molecule.properties)
        self.numbers = np.array(numbers)
        self._starts = np.cumsum([0, *sizes])
        self._atoms, self._positions = torch.tensor(np.array(atoms)), torch.tensor(np.reshape(coordinates, (-1, 3)))
        owners = np.repeat(np.arange(len(sizes)), sizes)
        counts = np.stack([np.bincount(owners, np.equal(atoms, z)) for z in ELEMENTS.values()], axis=1)
        self.element_counts = torch.tensor(counts)
        # In float64, since a total energy in float32 is good to 1 meV only.
        self.properties = torch.tensor(np.reshape(properties, (-1, len(UNITS))) * SCALE - counts @ FREE_ATOMS).float()

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[Data, Tensor]:
        atoms = slice(self._starts[index], self._starts[index + 1])
        return Data(pos=self._positions[atoms], z=self._atoms[atoms].long()), self.properties[index]
