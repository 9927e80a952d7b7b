"""The weight table: every tensor of a model, described before any is read.

It drives the loader, dummy weights and the memory plan, so the three cannot disagree.
"""

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from headrace.models.coding import Coding

W = TypeVar("W")
V = TypeVar("V")
U = TypeVar("U")

EXPERT_MATRICES = "expert_gate_up", "expert_down"


class Axis(NamedTuple):
    """A dimension with a meaning. Ranks divide it by name, in whole units (a head is never cut)."""

    name: Literal[
        "hidden", "inner", "vocab", "query_heads", "kv_heads", "head_dim", "routes", "experts", "expert_inner"
    ]
    units: int
    unit_size: int = 1


@dataclass(frozen=True)
class Stored:
    """One tensor of a checkpoint. Matrices are [outputs, inputs].

    Experts' matrices are [experts, outputs, inputs], and their name has `{}` where the expert's number goes.
    """

    name: str
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.units * axis.unit_size for axis in self.axes)

    def matrices(self) -> list["Stored"]:
        """Each expert's, or just this tensor."""
        return [self.matrix(expert) for expert in range(self.shape[0])] if len(self.axes) == 3 else [self]

    def matrix(self, expert: int) -> "Stored":
        return Stored(self.name.format(expert), self.axes[-2:])


class Role(enum.Enum):
    MATRIX = enum.auto()  # parts stacked along the outputs
    GATED = enum.auto()  # a gate and an up projection, which a back end may interleave
    SCALE = enum.auto()  # a norm's vector, held in float32


@dataclass(frozen=True)
class Weight:
    """What one op reads: one or more stored tensors, fused. Equal weights are tied, and loaded once."""

    role: Role
    parts: tuple[Stored, ...]
    biases: tuple[Stored, ...] = ()  # none, or one for each part; held in float32
    offset: float = 0.0  # added to a scale as it is loaded
    coding: Coding | None = None  # of a quantised matrix; see also Shard.coding

    @property
    def stored(self) -> tuple[Stored, ...]:
        return self.parts + self.biases


def linear(modules: dict[str, Axis], inputs: Axis, bias: bool = False, role: Role = Role.MATRIX) -> Weight:
    """Fuse the linear modules that read one input, given as {module name: its outputs}."""
    parts = tuple(Stored(f"{name}.weight", (outputs, inputs)) for name, outputs in modules.items())
    biases = tuple(Stored(f"{name}.bias", (outputs,)) for name, outputs in modules.items() if bias)
    return Weight(role, parts, biases)


def experts(
    router: str, module: str, projections: tuple[str, str, str], count: int, width: int, hidden: Axis
) -> dict[str, Weight]:
    """A mixture of gated MLPs, under the names that `Ops.experts` reads. `projections` are gate, up and down."""
    gate, up, down = (f"{module}.{{}}.{projection}.weight" for projection in projections)
    stack, inner = Axis("experts", count), Axis("expert_inner", width)
    return {
        "router": linear({router: Axis("routes", count)}, hidden),
        "expert_gate_up": Weight(
            Role.GATED, (Stored(gate, (stack, inner, hidden)), Stored(up, (stack, inner, hidden)))
        ),
        "expert_down": Weight(Role.MATRIX, (Stored(down, (stack, hidden, inner)),)),
    }


def scale(module: str, axis: Axis, offset: float = 0.0) -> Weight:
    return Weight(Role.SCALE, (Stored(f"{module}.weight", (axis,)),), offset=offset)


@dataclass(frozen=True)
class Table(Generic[W]):
    """A model's weights by the names that its functions use: descriptions at first, a back end's arrays after `map`."""

    outer: dict[str, W]
    layers: list[dict[str, W]]

    def distinct(self) -> Iterator[W]:
        return iter(dict.fromkeys(weight for group in (self.outer, *self.layers) for weight in group.values()))

    def nbytes(self, arrays_of: Callable[[W], Iterable[Any]]) -> int:
        """Of a back end's live arrays, with a tied one counted once."""
        values = {id(value): value for group in (self.outer, *self.layers) for value in group.values()}.values()
        return sum(array.nbytes for value in values for array in arrays_of(value) if array is not None)

    def zip(self, other: "Table[U]", combine: Callable[[W, U], V]) -> "Table[V]":
        pairs = zip((self.outer, *self.layers), (other.outer, *other.layers), strict=True)
        outer, *layers = ({name: combine(w, theirs[name]) for name, w in own.items()} for own, theirs in pairs)
        return Table(outer, layers)

    def map(self, convert: Callable[[W], V]) -> "Table[V]":
        outer, *layers = ({name: convert(w) for name, w in group.items()} for group in (self.outer, *self.layers))
        return Table(outer, layers)
