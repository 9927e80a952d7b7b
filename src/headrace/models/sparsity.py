"""Double Sparsity: a reply's token scores all keys by a few heavy channels, and attends exactly to the best.

The query heads of a KV head sum their scores and share one choice, or reads would grow with the group.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.models.base import Model
from headrace.models.sharding import Shard
from headrace.models.weights import Axis

# Always among the chosen. No tree is deeper than the recent ones reach, so only keys at their own entries are scored.
FIRST_TOKENS, RECENT_TOKENS = 4, 64


def make_sparse(model: Model, channels: NDArray[np.int32], tokens: int) -> None:
    """`channels` are [layers, kv heads, heavy channels]. A layer with a window stays dense."""
    if all(spec.window for spec in model.attentions):
        raise InputError("Every layer of this model has a sliding window, so --enable-double-sparsity has no use.")
    model.heavy_channels = channels
    model.attentions = [s if s.window else dataclasses.replace(s, heavy_tokens=tokens) for s in model.attentions]


def own_channels(channels: NDArray[np.int32], shard: Shard) -> NDArray[np.int32]:
    cut = shard.cut(Axis("kv_heads", channels.shape[1]))
    return np.pad(channels[:, cut.start : cut.end], ((0, 0), (0, cut.size - cut.end + cut.start), (0, 0)))
