"""The programs that run on the whole mesh, described from shapes alone. No weight needs to exist."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from headrace.backends.xla.compiling import Recipe
from headrace.backends.xla.ops import Kernels, XlaOps
from headrace.backends.xla.sparse import LabelledKV
from headrace.backends.xla.staging import PAGE_SIZE, Bucket
from headrace.backends.xla.weights import AXIS, BY_RANK, abstract_array, abstract_weights
from headrace.checkpoint.codes import FLOAT8
from headrace.engine.scheduler import Capacity
from headrace.models.adapters import AdapterRoom
from headrace.models.base import Model
from headrace.models.sharding import Shard
from headrace.models.sparsity import own_channels
from headrace.models.weights import Table, Weight

COPIED_SLOTS = PAGE_SIZE
_EVERYWHERE = PartitionSpec()
_NO_ROOM = AdapterRoom()


@dataclass(frozen=True)
class Programs:
    model: Model
    shard: Shard
    dtype: np.dtype[Any]
    capacity: Capacity
    mesh: Mesh
    kernels: Kernels
    has_8_bit_kv: bool = False
    room: AdapterRoom = _NO_ROOM

    @cached_property
    def weights(self) -> list[Any]:
        return abstract_weights(
            self.model.whole_table, self.shard, self.dtype, self.mesh, self.kernels.indexed_dtype(self.dtype)
        )

    @cached_property
    def kv(self) -> list[jax.ShapeDtypeStruct]:
        """Each layer's pool, the labels of those that have any, and any states."""
        model, pages = self.model, (self.capacity.pages, PAGE_SIZE)
        spec, dtype = self.shard.attention(model.attentions[0]), FLOAT8 if self.has_8_bit_kv else self.dtype
        kinds = [(spec.kv_heads * 2 * spec.head_dim, dtype)] * len(model.attentions)
        kinds += [(spec.kv_heads * model.label_count, dtype) for layer in model.attentions if layer.heavy_tokens]
        kinds += [(model.state_width, self.dtype)] * bool(model.state_width)
        return [abstract_array((*pages, width), self.kernels.indexed_dtype(kind), self.mesh) for width, kind in kinds]

    def factors(self, slots: int) -> list[Any]:
        """Beside `weights`: the adapters of so many slots, or None."""

        def pair(weight: Weight) -> Any:
            width, (outputs, inputs) = slots * self.room.slot_width(weight), self.shard.fused_shape(weight.parts)
            return tuple(abstract_array((width, size), self.dtype, self.mesh) for size in (inputs, outputs))

        return [pair(weight) if self.room.slot_width(weight) else None for weight in self.model.whole_table.distinct()]

    def bucket(self, tokens: int) -> Bucket:
        spec = self.shard.attention(self.model.attentions[0])
        return Bucket(tokens, self.kernels.heights(tokens, spec.query_heads // spec.kv_heads), self.capacity)

    def outer(self, weights: list[Any]) -> dict[str, Any]:
        return self._table(weights).outer

    def layers(self, bucket: Bucket) -> Recipe:
        """From weights, adapters, KV and a packed step to the residual stream and KV that takes the old one's place."""

        def layers(weights: list[Any], factors: list[Any], kv: list[Array], words: Array) -> tuple[Array, list[Array]]:
            ops = XlaOps(self.shard, self.dtype, self.kernels, bucket.heights, self.room.slots)
            weights = [replace(w, adapters=pair) if pair else w for w, pair in zip(weights, factors, strict=True)]
            x, written = self.model.forward(ops, self._table(weights), self._by_layer(kv), bucket.unpack(words))
            count, labels = len(self.model.attentions), [own.labels for own in written if isinstance(own, LabelledKV)]
            return x, [own.pool if isinstance(own, LabelledKV) else own for own in written[:count]] + labels + written[
                count:
            ]

        function = self._on_mesh(layers, (*[BY_RANK] * 3, _EVERYWHERE), (_EVERYWHERE, BY_RANK), donate_argnums=2)
        arguments = self.weights, self.factors(self.room.slots), self.kv, self._shared(np.int32, bucket.words)
        return Recipe(function, arguments, self.dtype == np.float32)

    def take(self, tokens: int, rows: int) -> Recipe:
        """Apart from `head`, which would otherwise be compiled again for every bucket."""

        def take(x: Array, chosen: Array) -> Array:
            return x[chosen]

        function = self._on_mesh(take, _EVERYWHERE, _EVERYWHERE)
        return Recipe(function, (self._hidden(tokens), self._shared(np.int32, rows)))

    def head(self, rows: int) -> Recipe:
        def head(outer: dict[str, Any], x: Array) -> Any:
            return self.model.head(XlaOps(self.shard, self.dtype, self.kernels), Table(outer, []), x)

        function = self._on_mesh(head, (BY_RANK, _EVERYWHERE), _EVERYWHERE)
        return Recipe(function, (self.outer(self.weights), self._hidden(rows)), self.dtype == np.float32)

    def copy_kv(self, pools: int) -> Recipe:
        def copy_kv(kv: list[Array], slots: Array) -> list[Array]:
            sources, targets = (jnp.divmod(row, PAGE_SIZE) for row in slots)
            return [pool.at[targets].set(pool[sources], mode="drop") for pool in kv]

        function = self._on_mesh(copy_kv, (BY_RANK, _EVERYWHERE), BY_RANK, donate_argnums=0)
        return Recipe(function, (self.kv[:pools], self._shared(np.int32, 2, COPIED_SLOTS)))

    def seat_adapter(self) -> Recipe:
        def seat_adapter(factors: list[Any], arriving: list[Any], slot: Array) -> Any:
            update = lax.dynamic_update_slice_in_dim
            return jax.tree.map(lambda whole, own: update(whole, own, slot * len(own), 0), factors, arriving)

        function = self._on_mesh(seat_adapter, (BY_RANK, BY_RANK, _EVERYWHERE), BY_RANK, donate_argnums=0)
        return Recipe(function, (self.factors(self.room.slots), self.factors(1), self._shared(np.int32)))

    def empty_pool(self, like: jax.ShapeDtypeStruct) -> Recipe:
        def empty_pool() -> Array:
            return jnp.zeros((self.capacity.pages, *like.shape[1:]), like.dtype)

        return Recipe(self._on_mesh(empty_pool, (), BY_RANK), ())

    def _by_layer(self, kv: list[Array]) -> list[Any]:
        if self.model.heavy_channels is None:
            return kv
        everyones = jnp.array([own_channels(self.model.heavy_channels, shard) for shard in self.shard.all_ranks()])
        layers = list(zip(self.model.attentions, kv, everyones[lax.axis_index(AXIS)], strict=False))
        rest = iter(kv[len(layers) :])
        return [
            *(LabelledKV(pool, next(rest), own) if spec.heavy_tokens else pool for spec, pool, own in layers),
            *rest,
        ]

    def _table(self, weights: list[Any]) -> Table[Any]:
        return self.model.whole_table.map(
            dict(zip(self.model.whole_table.distinct(), weights, strict=True)).__getitem__
        )

    def _on_mesh(self, function: Any, inputs: Any, outputs: Any, **settings: Any) -> Any:
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        return jax.jit(mapped, **settings)

    def _hidden(self, rows: int) -> jax.ShapeDtypeStruct:
        return self._shared(np.float32, rows, self.model.config.hidden_size)

    def _shared(self, dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, _EVERYWHERE))
