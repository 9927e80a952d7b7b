"""The TPU's kernels: our paged attention and quantised product, and JAX's grouped product."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jax.experimental.pallas.ops.tpu.megablox import gmm

from headrace.backends.xla.matrix import Matrix
from headrace.backends.xla.portable import expanded_product
from headrace.backends.xla.softmax import Partial, absorb, is_own, page_range, visibility
from headrace.backends.xla.staging import PAGE_SIZE, Item, Staged, Token
from headrace.models.ops import Attention

Ref = Any

_SUBLANES = 16  # of 16-bit values
_MATRIX_ROWS = 128  # fewer leave the matrix unit waiting for its weights
_BLOCK_BYTES = 1 << 20
_DECODED_INPUTS, _DECODED_OUTPUTS = 1024, 128
_VMEM_BYTES = 16 << 20  # what every generation has


@dataclass(frozen=True)
class Pallas:
    interpret: bool
    name, fewest_tokens = "pallas", _SUBLANES

    def indexed_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype

    def heights(self, tokens: int, group: int) -> tuple[int, ...]:
        return (min(max(_MATRIX_ROWS >> (group - 1).bit_length(), _SUBLANES), tokens & -tokens),)

    def attend(self, queries: Array, pool: Array, step: Staged, heights: tuple[int, ...], spec: Attention) -> Array:
        """One grid step for each item. Those of a tile follow one another, so its output stays in place meanwhile."""
        (height,), (tiling,), table = heights, step.tilings, step.page_table[:, None]
        pages = min(max(_BLOCK_BYTES // (pool[0].size * pool.dtype.itemsize), 1), 4)

        def by_tile(array: Array) -> pl.BlockSpec:
            return pl.BlockSpec((height, array.shape[1]), lambda index, items: (_item(items, index).tile, 0))

        def own_pages(index: Array, items: Ref) -> tuple[Array, int, int]:
            return _item(items, index).span, 0, 0

        grid = tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tiling.count[0],),
            in_specs=[
                pl.BlockSpec((None, *table.shape[1:]), own_pages, memory_space=tpu.SMEM),
                by_tile(step.tokens),
                by_tile(queries),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=by_tile(queries),
            scratch_shapes=[
                tpu.VMEM((2, pages, *pool.shape[1:]), pool.dtype),
                tpu.SemaphoreType.DMA((2,)),
                tpu.VMEM((spec.query_heads, height, 1), jnp.float32),
            ],
        )
        kernel = pl.pallas_call(
            partial(_attend_item, spec),
            jax.ShapeDtypeStruct(queries.shape, queries.dtype),
            grid_spec=grid,
            compiler_params=tpu.CompilerParams(dimension_semantics=("arbitrary",), vmem_limit_bytes=_VMEM_BYTES),
            interpret=tpu.InterpretParams() if self.interpret else False,
            name="paged_attention",
        )
        out: Array = kernel(tiling.items.ravel(), table, step.tokens, queries, pool)
        return jnp.where(Token(*step.tokens.T).span[:, None] >= 0, out, 0)  # no item writes the padding

    def coded_product(self, x: Array, weight: Matrix) -> Array:
        """The codes of a few outputs at a time are decoded in fast memory, where there is room for `x` beside them."""
        if x.size * x.dtype.itemsize > _VMEM_BYTES // 4:
            return expanded_product(x, weight)
        width = min(_DECODED_OUTPUTS, weight.outputs)
        # A TPU's vector unit has no float16.
        scales, zeros = jax.tree.map(lambda array: array.astype(jnp.float32), (weight.scales, weight.zeros))
        codes = Matrix(weight.weight, scales, zeros, coding=weight.coding)

        def by_outputs(array: Any) -> pl.BlockSpec:
            return pl.BlockSpec((len(array), width), lambda index: (0, index))

        out = jax.ShapeDtypeStruct((len(x), weight.outputs), jnp.float32)
        kernel = pl.pallas_call(
            _decode_and_multiply,
            out,
            grid=(pl.cdiv(weight.outputs, width),),
            in_specs=[pl.BlockSpec(x.shape, lambda index: (0, 0)), jax.tree.map(by_outputs, codes)],
            out_specs=by_outputs(x),
            compiler_params=tpu.CompilerParams(dimension_semantics=("parallel",), vmem_limit_bytes=_VMEM_BYTES),
            interpret=self.interpret,
            name="coded_product",
        )
        result: Array = kernel(x, codes)
        return result

    def grouped_product(self, x: Array, weight: Array, sizes: Array) -> Array:
        height = min(-(-len(x) // _SUBLANES) * _SUBLANES, _MATRIX_ROWS)
        padded, tiling = (
            jnp.pad(x, ((0, -len(x) % height), (0, 0))),
            (height, *(min(n, 1024) for n in weight.shape[:0:-1])),
        )
        out: Array = gmm(padded, weight, sizes, jnp.float32, tiling, None, None, True, self.interpret)
        return out[: len(x)]


def _decode_and_multiply(x: Ref, codes: Matrix, out: Ref) -> None:
    bounds = [(start, min(start + _DECODED_INPUTS, x.shape[1])) for start in range(0, x.shape[1], _DECODED_INPUTS)]
    out[...] = sum(
        jnp.dot(x[:, start:end], codes.floats(start, end).astype(x.dtype), preferred_element_type=jnp.float32)
        for start, end in bounds
    )


def _item(items: Ref, index: Array) -> Item:
    fields = len(Item._fields)
    return Item(*(items[field * (items.shape[0] // fields) + index] for field in range(fields)))


def _attend_item(
    spec: Attention,
    items: Ref,
    table: Ref,
    tokens: Ref,
    queries: Ref,
    pool: Ref,
    out: Ref,
    blocks: Ref,
    arrivals: Ref,
    logs: Ref,
) -> None:
    """A KV head's rows are the whole tile under each of its query heads in turn. Other spans' rows are dropped."""
    item, pages, (height, _) = _item(items, pl.program_id(0)), blocks.shape[1], out.shape
    group, width = spec.query_heads // spec.kv_heads, spec.head_dim
    first_page, end_page = page_range(item, spec)
    count = lax.div(end_page - first_page + pages - 1, pages)

    def fetch(number: Array | int, wait: bool) -> None:
        for place in range(pages):
            page = first_page + number * pages + place

            @pl.when(page < end_page)
            def _(page: Array = page, place: int = place) -> None:
                side = number & 1
                copy = tpu.make_async_copy(pool.at[table[0, page]], blocks.at[side, place], arrivals.at[side])
                copy.wait() if wait else copy.start()

    def columns(array: Array, index: int) -> Array:
        return array[:, index * width : (index + 1) * width]

    fetch(0, wait=False)
    facts, tile = jnp.concatenate([tokens[...]] * group), queries[...]
    token = Token(*(facts[:, field : field + 1] for field in range(len(Token._fields))))
    members, before = [range(kv * group, (kv + 1) * group) for kv in range(spec.kv_heads)], out[...].astype(jnp.float32)
    heads, begun = ([jnp.concatenate([columns(array, i) for i in own]) for own in members] for array in (tile, before))
    begun_logs = [jnp.concatenate([logs[i] for i in own]) for own in members]

    def block(number: Array, partials: list[Partial]) -> list[Partial]:
        fetch(number + 1, wait=False)
        fetch(number, wait=True)
        start, stored = (first_page + number * pages) * PAGE_SIZE, blocks[number & 1].reshape(pages * PAGE_SIZE, -1)
        stored = stored.astype(tile.dtype)
        entry = start + lax.broadcasted_iota(jnp.int32, (1, len(stored)), 1)
        visible = visibility(token, item.root, item.end, entry, spec)
        exists = start + lax.broadcasted_iota(jnp.int32, (len(stored), width), 0) < item.end
        updated = []
        for kv, (so_far, head) in enumerate(zip(partials, heads, strict=True)):
            # What lies past the span's end may not be numbers. Older TPUs select in 32 bits only.
            values = jnp.where(exists, columns(stored, 2 * kv + 1).astype(jnp.float32), 0).astype(stored.dtype)
            updated.append(absorb(so_far, head, columns(stored, 2 * kv), values, token.position, visible, spec))
        return updated

    partials = lax.fori_loop(
        0, count, block, [Partial.begun(item.start > 0, *own) for own in zip(begun, begun_logs, strict=True)]
    )
    rows = [(so_far, slice(i * height, (i + 1) * height)) for so_far in partials for i in range(group)]
    is_written = is_own(token, item)[:height]
    results = jnp.concatenate([so_far.result()[own] for so_far, own in rows], axis=1)
    out[...] = jnp.where(is_written, results, before).astype(out.dtype)
    for head, (so_far, own) in enumerate(rows):
        logs[head] = jnp.where(is_written, so_far.logs()[own], logs[head])
