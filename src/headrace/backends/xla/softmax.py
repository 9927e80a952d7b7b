"""What attention does with one block of keys, for the portable code and the Pallas kernel alike.

A row is one query head of one token. A row's facts are [..., rows, 1], and a block's entries [..., 1, keys].
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from headrace.backends.xla.staging import PAGE_SIZE, Item, Token
from headrace.models.ops import Attention

_PAGE_BITS = PAGE_SIZE.bit_length() - 1
_NO_SCORE = -1e30  # finite, so that a row that has seen no key yet makes no NaN


class Partial(NamedTuple):
    best: Array  # [..., rows, 1]
    total: Array  # [..., rows, 1]
    sums: Array  # [..., rows, head_dim]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Partial":
        column = *shape[:-1], 1
        return cls(jnp.full(column, _NO_SCORE, jnp.float32), *(jnp.zeros(s, jnp.float32) for s in (column, shape)))

    def result(self) -> Array:
        return self.sums / jnp.maximum(self.total, 1e-30)


def page_range(item: Item, spec: Attention) -> tuple[Array, Array]:
    """The first page that an item reads, and the one after its last."""
    first = jnp.maximum(item.lowest - spec.window + 1, 0) if spec.window else jnp.zeros_like(item.lowest)
    return first >> _PAGE_BITS, (item.end + PAGE_SIZE - 1) >> _PAGE_BITS


def visibility(token: Token, root: Array, entry: Array, spec: Attention) -> Array:
    """Ancestors outside the window must have been cleared already."""
    node = entry - root
    ancestors = jnp.where(node < 32, token.low_ancestors, token.high_ancestors)
    is_ancestor = ((ancestors >> (node & 31)) & 1 == 1) & (node > 0) & (node < 64)
    is_plain: Array = entry <= token.plain_to
    if spec.first_entry:
        is_plain &= entry >= jnp.minimum(token.position, spec.first_entry)
    return (is_plain & (entry > token.position - spec.window) if spec.window else is_plain) | is_ancestor


def absorb(
    partial: Partial, queries: Array, keys: Array, values: Array, position: Array, visible: Array, spec: Attention
) -> Partial:
    scores = jnp.einsum("...rd,...kd->...rk", queries, keys, preferred_element_type=jnp.float32) * spec.scale
    if spec.score_cap:
        scores = spec.score_cap * jnp.tanh(scores / spec.score_cap)
    if length := spec.temperature_length:
        scores *= jnp.log(jnp.maximum(position, length).astype(jnp.float32)) / math.log(length)
    scores = jnp.where(visible, scores, -jnp.inf)
    best = jnp.maximum(partial.best, scores.max(-1, keepdims=True))
    weights, fading = jnp.exp(scores - best), jnp.exp(partial.best - best)
    sums = jnp.einsum("...rk,...kd->...rd", weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
    return Partial(best, partial.total * fading + weights.sum(-1, keepdims=True), partial.sums * fading + sums)
