"""The model's ops in JAX, as one device of the mesh sees them inside `shard_map`."""

from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from headrace.backends.xla.matrix import Matrix
from headrace.backends.xla.portable import by_expert, product
from headrace.backends.xla.sparse import LabelledKV, attend_sparsely
from headrace.backends.xla.staging import PAGE_SIZE, Staged, Token
from headrace.backends.xla.weights import AXIS
from headrace.checkpoint.codes import FLOAT8, LARGEST_FLOAT8
from headrace.engine.step import MAX_TREE_NODES
from headrace.models.ops import Activation, Attention, Routing, Weights
from headrace.models.sharding import Shard
from headrace.models.weights import EXPERT_MATRICES, Axis


class Kernels(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def fewest_tokens(self) -> int: ...

    def indexed_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """What the KV pool and the experts are held as."""

    def heights(self, tokens: int, group: int) -> tuple[int, ...]:
        """Of attention's tiles in a step of so many tokens; see `Bucket`."""

    def attend(self, queries: Array, pool: Array, step: Staged, heights: tuple[int, ...], spec: Attention) -> Array:
        """From and to [tokens, query heads x head_dim]."""

    def coded_product(self, x: Array, weight: Matrix) -> Array:
        """`x` has the matrix's order and its padding."""

    def grouped_product(self, x: Array, weight: Array, sizes: Array) -> Array:
        """The first `sizes[0]` rows by the first expert's matrix, and so on. Rows that are left over mean nothing."""


class XlaOps:
    """KV is [pages, page size, kv heads x keys and values x head_dim]. The residual stream is float32."""

    def __init__(
        self, shard: Shard, dtype: np.dtype[Any], kernels: Kernels, heights: tuple[int, ...] = (), slots: int = 0
    ) -> None:
        self._shard, self._dtype, self._kernels, self._heights = shard, dtype, kernels, heights
        self._slots = slots
        # Layers that are alike are then traced and lowered once.
        self.attention = jax.jit(self._attention, static_argnames="spec")
        self._experts = jax.jit(self._mix, static_argnames="routing")

    def embed(self, step: Staged, table: Matrix, scale: float = 1.0) -> Array:
        own = Token(*step.tokens.T).id - self._start(Axis("vocab", self._shard.config.vocab_size))
        self._is_own_slot = Token(*step.tokens.T).adapter[:, None, None] == jnp.arange(self._slots)[:, None]
        is_held, hidden = (own >= 0) & (own < table.outputs), self._shard.config.hidden_size
        rows = table[:, own].floats()[:hidden].T if table.coding else table.weight[own].astype(jnp.float32)
        return self._sum_over_ranks(jnp.where(is_held[:, None], rows, 0)) * scale

    def norm(self, x: Array, scale: Array, eps: float) -> Array:
        return _rms_norm(x, scale, eps).astype(self._dtype)

    def linear(self, h: Array, weight: Matrix) -> Array:
        return _biased(self._adapted(h, weight), weight)

    def gated_linear(self, h: Array, weight: Matrix, activation: Activation) -> Array:
        return self._gate(self.linear(h, weight), activation)

    def add_linear(self, x: Array, h: Array, weight: Matrix) -> Array:
        return x + _biased(self._sum_over_ranks(self._adapted(h, weight)), weight)

    def add_normed_linear(
        self, x: Array, h: Array, weight: Matrix, scale: Array, eps: float, plus: Array | None = None
    ) -> Array:
        share = self._adapted(h, weight)
        return x + _rms_norm(_biased(self._sum_over_ranks(share if plus is None else share + plus), weight), scale, eps)

    def experts(self, h: Array, weights: Weights, step: Staged, routing: Routing) -> Array:
        matrices = (weights[name] for name in ("router", *EXPERT_MATRICES))
        share: Array = self._experts(h, *matrices, Token(*step.tokens.T).span >= 0, routing)
        return share

    def add_experts(self, x: Array, h: Array, weights: Weights, step: Staged, routing: Routing) -> Array:
        return x + self._sum_over_ranks(self.experts(h, weights, step, routing))

    def states(self, x: Array, scale: Array, eps: float) -> Array:
        return _rms_norm(x, scale, eps)

    def copy(self, x: Array) -> Array:
        return x

    def join(self, *parts: Array) -> Array:
        return jnp.concatenate(parts, axis=1).astype(self._dtype)

    def remember(self, x: Array, states: Array, step: Staged, is_guess: bool = False) -> Array:
        token, rows = Token(*step.tokens.T), lax.bitcast_convert_type(x.astype(self._dtype), states.dtype)
        return states.at[jnp.divmod(token.kept_slot if is_guess else token.slot, PAGE_SIZE)].set(rows, mode="drop")

    def recall(self, states: Array, step: Staged) -> Array:
        rows = states[jnp.divmod(Token(*step.tokens.T).parent_slot, PAGE_SIZE)]
        return jnp.asarray(lax.bitcast_convert_type(rows, self._dtype), jnp.float32)

    def logits(self, h: Array, weight: Matrix, cap: float | None = None, scale: float = 1.0) -> Array:
        logits = lax.all_gather(_capped(self.linear(h, weight) * scale, cap), AXIS, axis=1, tiled=True)
        return jnp.asarray(logits[:, : self._shard.config.logit_count])

    def _attention(
        self,
        qkv: Array,
        kv: Array | LabelledKV,
        step: Staged,
        spec: Attention,
        query_scale: Array | None = None,
        key_scale: Array | None = None,
    ) -> tuple[Array, Array | LabelledKV]:
        spec, token = self._shard.attention(spec), Token(*step.tokens.T)
        heads = qkv.reshape(len(qkv), -1, spec.head_dim)
        q, k, v = jnp.split(heads, [spec.query_heads, spec.query_heads + spec.kv_heads], axis=1)
        q, k = _rotate(q, query_scale, token.position, spec), _rotate(k, key_scale, token.position, spec)
        queries, pool = q.reshape(len(q), -1).astype(self._dtype), kv.pool if isinstance(kv, LabelledKV) else kv
        pool = self._stored(pool, token, jnp.stack([k, v], axis=2))
        if spec.window and spec.window < MAX_TREE_NODES:
            step = step._replace(tokens=jnp.stack(_nearest_ancestors(token, spec.window), axis=1))
        out = self._kernels.attend(queries, pool, step, self._heights, spec)
        if not isinstance(kv, LabelledKV):
            return out, pool
        labels = self._stored(kv.labels, token, jnp.take_along_axis(k, kv.channels[None], axis=2))
        kv = LabelledKV(pool, labels, kv.channels)
        return attend_sparsely(queries, kv, step, spec, out), kv

    def _stored(self, pool: Array, token: Token, values: Array) -> Array:
        entries = values.reshape(len(values), -1).astype(self._dtype)
        if pool.dtype.itemsize == 1:
            entries = entries.clip(-LARGEST_FLOAT8, LARGEST_FLOAT8).astype(FLOAT8)
        return pool.at[jnp.divmod(token.slot, PAGE_SIZE)].set(
            lax.bitcast_convert_type(entries, pool.dtype), mode="drop"
        )

    def _mix(self, h: Array, router: Matrix, gate_up: Matrix, down: Matrix, is_token: Array, routing: Routing) -> Array:
        shares, chosen = lax.top_k(jax.nn.softmax(_capped(product(h, router.weight), routing.cap)), routing.chosen)
        if routing.renormalise:
            shares /= shares.sum(1, keepdims=True)
        own = chosen - self._start(Axis("experts", routing.experts))
        is_held = is_token[:, None] & (own >= 0) & (own < len(down.weight))
        own = jnp.where(is_held, own, len(down.weight)).ravel()
        order, sizes = jnp.argsort(own), (own[:, None] == jnp.arange(len(down.weight))).sum(0)
        multiply = partial(self._grouped, sizes=sizes)
        results = multiply(self._gate(multiply(h[order // routing.chosen], gate_up), routing.activation), down)
        results = results[jnp.argsort(order)].reshape(*shares.shape, -1)
        return jnp.where(is_held[:, :, None], results * shares[:, :, None], 0).sum(1)

    def _adapted(self, h: Array, weight: Matrix) -> Array:
        """See backends.slots."""
        result = self._product(h, weight)
        if weight.adapters is None:
            return result
        ranks = jnp.where(self._is_own_slot, product(h, weight.adapters[0]).reshape(len(h), self._slots, -1), 0)
        return result + product(ranks.reshape(len(h), -1).astype(self._dtype), weight.adapters[1], "io")

    def _product(self, h: Array, weight: Matrix) -> Array:
        if not weight.coding:
            return product(h, weight.weight)
        if weight.order is not None:
            h = (lax.all_gather(h, AXIS, axis=1, tiled=True) if weight.reads_all_ranks else h)[:, weight.order]
        return self._kernels.coded_product(jnp.pad(h, ((0, 0), (0, weight.coded_width - h.shape[1]))), weight)

    def _grouped(self, x: Array, weight: Matrix, sizes: Array) -> Array:
        if not weight.coding:
            return self._kernels.grouped_product(x, weight.weight, sizes)
        return by_expert(x, sizes, weight.outputs, lambda rows, expert: self._product(rows, weight[expert]))

    def _gate(self, both: Array, activation: Activation) -> Array:
        gate, up = jnp.split(both, 2, axis=1)
        return ((jax.nn.silu(gate) if activation == "silu" else jax.nn.gelu(gate)) * up).astype(self._dtype)

    def _start(self, axis: Axis) -> Array:
        """Of this device's share. One that is all padding starts past the end."""
        cuts = (shard.cut(axis) for shard in self._shard.all_ranks())
        return jnp.array([cut.start for cut in cuts])[lax.axis_index(AXIS)]

    def _sum_over_ranks(self, x: Array) -> Array:
        # The weights' type halves what crosses the links.
        return x if self._shard.ranks == 1 else lax.psum(x.astype(self._dtype), AXIS).astype(jnp.float32)


def _biased(x: Array, weight: Matrix) -> Array:
    return x if weight.bias is None else x + weight.bias


def _capped(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x


def _rms_norm(x: Array, scale: Array, eps: float) -> Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * scale


def _rotate(heads: Array, scale: Array | None, positions: Array, spec: Attention) -> Array:
    low, high = jnp.split(heads if scale is None else _rms_norm(heads, scale, spec.norm_eps), 2, axis=-1)
    angles = positions[:, None, None] * jnp.array(spec.rope.frequencies, jnp.float32)
    cos, sin = jnp.cos(angles) * spec.rope.magnitude, jnp.sin(angles) * spec.rope.magnitude
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def _nearest_ancestors(token: Token, count: int) -> Token:
    """Deeper nodes have higher bits, so these are the ones that a window of `count` positions holds."""
    place = jnp.arange(32)
    bits = (jnp.stack([token.low_ancestors, token.high_ancestors], axis=1)[:, :, None] >> place & 1).reshape(-1, 64)
    low, high = ((bits * (lax.cumsum(bits, axis=1, reverse=True) <= count)).reshape(-1, 2, 32) << place).sum(2).T
    return token._replace(low_ancestors=low, high_ancestors=high)
