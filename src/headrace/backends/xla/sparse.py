"""Double Sparsity in plain JAX, for every device: a loop over the step's sparse tokens."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from headrace.backends.xla.portable import widened
from headrace.backends.xla.softmax import Partial, absorb
from headrace.backends.xla.staging import PAGE_SIZE, Staged, Token
from headrace.models.ops import Attention
from headrace.models.sparsity import FIRST_TOKENS, RECENT_TOKENS

_GROWTH = 2  # from one size of context to the next; each is compiled


class LabelledKV(NamedTuple):
    pool: Array
    labels: Array  # [pages, page size, kv heads x heavy channels]
    channels: Array  # [kv heads, heavy channels]


def attend_sparsely(queries: Array, kv: LabelledKV, step: Staged, spec: Attention, out: Array) -> Array:
    """Writes over the sparse tokens' rows of `out`."""
    is_sparse, sizes = Token(*step.tokens.T).is_sparse, [step.page_table.shape[1]]
    if sizes[0] * PAGE_SIZE <= spec.heavy_tokens:
        return out
    while sizes[0] // _GROWTH * PAGE_SIZE > spec.heavy_tokens:
        sizes.insert(0, sizes[0] // _GROWTH)
    (indices,), heads = jnp.nonzero(is_sparse, size=len(is_sparse)), jnp.arange(spec.kv_heads)[:, None]

    def one_token(number: Array, out: Array) -> Array:
        token = Token(*step.tokens[index := indices[number]])
        table, query = step.page_table[token.span], queries[index].reshape(spec.kv_heads, -1, spec.head_dim)
        size = (jnp.array(sizes) * PAGE_SIZE <= token.position).sum()
        best = lax.switch(size, [partial(_best, kv, spec, pages) for pages in sizes], table, query, token.position)
        entries = jnp.concatenate([best, jnp.tile(_recent(token), (spec.kv_heads, 1))], axis=1)
        by_head = kv.pool.reshape(*kv.pool.shape[:2], spec.kv_heads, 2, spec.head_dim)
        stored = widened(by_head[table[entries // PAGE_SIZE], entries % PAGE_SIZE, heads], query.dtype)
        keys, values = stored[:, :, 0], stored[:, :, 1]
        result = absorb(Partial.empty(query.shape), query, keys, values, token.position, jnp.array(True), spec).result()
        return out.at[index].set(result.ravel().astype(out.dtype))

    return jnp.asarray(lax.fori_loop(0, is_sparse.sum(), one_token, out))


def _best(kv: LabelledKV, spec: Attention, pages: int, table: Array, query: Array, position: Array) -> Array:
    """[kv heads, entries], the first ones among them."""
    labels = widened(kv.labels[table[:pages]], query.dtype).reshape(pages * PAGE_SIZE, *kv.channels.shape)
    summed = jnp.take_along_axis(query.astype(jnp.float32).sum(axis=1), kv.channels, axis=1)
    entry, scores = jnp.arange(len(labels)), jnp.nan_to_num((labels * summed).sum(axis=2).T)
    scores = jnp.where(entry < FIRST_TOKENS, jnp.inf, jnp.where(entry <= position - RECENT_TOKENS, scores, -jnp.inf))
    return jnp.asarray(lax.top_k(scores, spec.heavy_tokens - RECENT_TOKENS)[1])


def _recent(token: Token) -> Array:
    """The entries of the last positions. Those past the root are the token's ancestors'."""
    bits = jnp.stack([token.low_ancestors, token.high_ancestors])[:, None] >> jnp.arange(32) & 1
    (nodes,), depth = (
        jnp.nonzero(bits.ravel(), size=bits.size),
        token.position - jnp.arange(RECENT_TOKENS) - token.plain_to,
    )
    return jnp.asarray(token.plain_to + jnp.where(depth > 0, nodes[depth], depth))
