"""Paged attention and grouped products in plain JAX, for CPUs and GPUs. Their loops stop where the step's work does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from headrace.backends.xla.matrix import Matrix
from headrace.backends.xla.softmax import Partial, absorb, is_own, page_range, visibility
from headrace.backends.xla.staging import NOWHERE, PAGE_SIZE, Item, Staged, Tiling, Token
from headrace.checkpoint.codes import FLOAT8
from headrace.models.ops import Attention

_TILE_TOKENS = 64


def product(x: Array, weight: Array, axes: str = "oi") -> Array:
    """x @ weight.T, in float32. XLA's CPU would widen the whole weight first for any other type, or for one row."""
    rows = jnp.pad(x, ((0, int(len(x) == 1)), (0, 0)))
    return jnp.einsum(f"ti,{axes}->to", rows, weight, preferred_element_type=jnp.float32)[: len(x)]


@dataclass(frozen=True)
class Portable:
    pages_at_once: int  # a CPU wants few, to waste nothing, and a GPU many, to launch seldom
    name, fewest_tokens = "plain", 1

    def indexed_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Their bits, since XLA's CPU widens a whole array of 16-bit floats to reach a part of it."""
        return np.dtype(f"uint{8 * dtype.itemsize}")

    def heights(self, tokens: int, group: int) -> tuple[int, ...]:
        return (1, min(tokens, _TILE_TOKENS)) if tokens > 1 else (1,)

    def attend(self, queries: Array, pool: Array, step: Staged, heights: tuple[int, ...], spec: Attention) -> Array:
        out = jnp.zeros_like(queries), jnp.zeros((len(queries), spec.query_heads), jnp.float32)
        for height, tiling in zip(heights[::-1], step.tilings[::-1], strict=True):  # shared prefixes first
            most_items = tiling.items.shape[1]
            lanes = min(max(self.pages_at_once // (1 if height == 1 else 8), 1), most_items)
            pages = min(max(self.pages_at_once // 4 // lanes, 1 if height == 1 else 2), step.page_table.shape[1])
            tiling = tiling._replace(items=jnp.pad(tiling.items, ((0, 0), (0, -most_items % lanes))))
            some_items = partial(_attend_items, queries, pool, step, spec, tiling, height, lanes, pages)
            out = lax.fori_loop(0, -(-tiling.count[0] // lanes), some_items, out)
        return out[0]

    def coded_product(self, x: Array, weight: Matrix) -> Array:
        return expanded_product(x, weight)

    def grouped_product(self, x: Array, weight: Array, sizes: Array) -> Array:
        """XLA's own ragged product would multiply each row by every expert, off a TPU."""

        def multiply(rows: Array, expert: Array) -> Array:
            return product(rows, lax.bitcast_convert_type(weight[expert], x.dtype))

        return by_expert(x, sizes, weight.shape[1], multiply)


def widened(stored: Array, dtype: Any) -> Array:
    """From what the pool holds, which is `dtype` or FP8, perhaps as bits."""
    return jnp.asarray(lax.bitcast_convert_type(stored, FLOAT8 if stored.dtype.itemsize == 1 else dtype), dtype)


def expanded_product(x: Array, weight: Matrix) -> Array:
    return product(x, weight.floats().astype(x.dtype), "io")


def by_expert(x: Array, sizes: Array, outputs: int, multiply: Callable[[Array, Array], Array]) -> Array:
    """Rows are sorted by expert, and are taken a tile at a time."""
    height = min(max(len(x) // len(sizes), 1) * 2, 256, len(x))
    tiles, starts = -(-sizes // height), jnp.cumsum(sizes) - sizes
    ends, padded = jnp.cumsum(tiles), jnp.pad(x, ((0, height), (0, 0)))

    def tile(index: Array, out: Array) -> Array:
        # A tile may run past its expert's rows, which the next expert then writes again.
        expert = (ends <= index).sum()
        start = starts[expert] + (index - ends[expert] + tiles[expert]) * height
        result = multiply(lax.dynamic_slice_in_dim(padded, start, height), expert)
        return lax.dynamic_update_slice_in_dim(out, result, start, 0)

    out: Array = lax.fori_loop(0, ends[-1], tile, jnp.zeros((len(padded), outputs), jnp.float32))
    return out[: len(x)]


def _attend_items(
    queries: Array,
    pool: Array,
    step: Staged,
    spec: Attention,
    tiling: Tiling,
    height: int,
    lanes: int,
    pages: int,
    index: Array,
    out: tuple[Array, Array],
) -> tuple[Array, Array]:
    """`out` has the results so far, and the logarithms of their weights."""
    item = Item(*lax.dynamic_slice_in_dim(tiling.items, index * lanes, lanes, axis=1)[:, :, None])
    tokens, group = item.tile * height + jnp.arange(height), spec.query_heads // spec.kv_heads
    # From here on arrays are [lanes, kv heads, rows, ...].
    token = Token(*jnp.moveaxis(step.tokens[tokens].repeat(group, axis=1), -1, 0)[:, :, None, :, None])
    first_page, end_page = page_range(item, spec)

    def by_heads(array: Array) -> Array:
        own = array[tokens].reshape(lanes, height, spec.kv_heads, group, -1).swapaxes(1, 2)
        return own.reshape(lanes, spec.kv_heads, height * group, -1)

    def written(array: Array, rows: Array) -> Array:
        own = rows.astype(array.dtype).reshape(lanes, spec.kv_heads, height, -1).swapaxes(1, 2)
        targets = jnp.where(is_own(Token(*step.tokens.T[:, tokens]), item) & (item.end > 0), tokens, NOWHERE)
        return array.at[targets].set(own.reshape(lanes, height, -1), mode="drop")

    def block(number: Array, so_far: Partial) -> Partial:
        start = first_page + number * pages
        own_pages = step.page_table[item.span, jnp.clip(start + jnp.arange(pages), 0, end_page - 1)]
        entry = start * PAGE_SIZE + jnp.arange(pages * PAGE_SIZE)
        # What lies past a span's end was another request's, and may not be numbers.
        stored = jnp.where((entry < item.end)[:, :, None], pool[own_pages].reshape(*entry.shape, -1), 0)
        stored = widened(stored, queries.dtype).reshape(*entry.shape, spec.kv_heads, 2, -1)
        keys, values = stored.transpose(3, 0, 2, 1, 4)
        visible = visibility(token, item.root[:, None, None], item.end[:, None, None], entry[:, None, None], spec)
        return absorb(so_far, heads, keys, values, token.position, visible, spec)

    heads, blocks = by_heads(queries), -(-(end_page - first_page).max() // pages)
    so_far = lax.fori_loop(0, blocks, block, Partial.begun(item.start[:, None, None] > 0, *map(by_heads, out)))
    return written(out[0], so_far.result()), written(out[1], so_far.logs())
