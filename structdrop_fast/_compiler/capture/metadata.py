"""MONAI's MetaTensor, which a graph holds as a plain tensor. Its metadata says where a scan lies."""

import copy
import functools
from typing import NamedTuple

from torch import Tensor

_READ_VALUES = frozenset(["array", "get_array", "as_tensor", "astype"])  # and libraries use these names for much else


class Metadata(NamedTuple):
    kind: type[Tensor]
    attributes: dict[str, object]

    @staticmethod
    def of(x: Tensor) -> "Metadata | None":
        return Metadata(type(x), vars(x)) if type(x).__module__.startswith("monai.") else None

    def is_read_by(self, names: set[str]) -> bool:
        """Whether code with these names can tell it from that of another scan."""
        return not (names.isdisjoint(self.attributes) and names.isdisjoint(_own_names(self.kind)))

    def put_on(self, x: Tensor) -> Tensor:
        x = x.as_subclass(self.kind)
        vars(x).update(copy.deepcopy(self.attributes))
        return x


@functools.cache
def _own_names(kind: type) -> set[str]:
    return {name for name in {*dir(kind)} - {*dir(Tensor)} - _READ_VALUES if not name.startswith("__")}
