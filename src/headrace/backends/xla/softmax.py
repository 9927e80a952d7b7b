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

    @classmethod
    def begun(cls, is_begun: Array, result: Array, logs: Array) -> "Partial":
        """Empty, or from where another left off."""
        sums = jnp.where(is_begun, result.astype(jnp.float32), 0)
        return cls(jnp.where(is_begun, logs, _NO_SCORE), jnp.where(is_begun, jnp.ones_like(logs), 0), sums)

    def logs(self) -> Array:
        return self.best + jnp.log(jnp.maximum(self.total, 1e-30))

    def result(self) -> Array:
        return self.sums / jnp.maximum(self.total, 1e-30)


def page_range(item: Item, spec: Attention) -> tuple[Array, Array]:
    """The first page that an item reads, and the one after its last."""
    first = jnp.maximum(item.lowest - spec.window + 1, item.start) if spec.window else item.start
    end = item.end * (1 - item.is_sparse) if spec.heavy_tokens else item.end
    return first >> _PAGE_BITS, (end + PAGE_SIZE - 1) >> _PAGE_BITS


def is_own(token: Token, item: Item) -> Array:
    return jnp.asarray(jnp.where(item.is_run == 1, token.run, token.span) == item.span)


def visibility(token: Token, root: Array, end: Array, entry: Array, spec: Attention) -> Array:
    """Ancestors outside the window must have been cleared already."""
    node = entry - root
    ancestors = jnp.where(node < 32, token.low_ancestors, token.high_ancestors)
    is_ancestor = ((ancestors >> (node & 31)) & 1 == 1) & (node > 0) & (node < 64)
    is_plain: Array = entry <= jnp.minimum(token.plain_to, end - 1)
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
