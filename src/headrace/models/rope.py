"""Rotary position frequencies, with the scalings that the supported families publish."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError

Positive = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class Rope:
    """Channel i and channel i + head_dim / 2 turn together by position * frequencies[i], scaled by `magnitude`."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    reach: int = 0  # positions that the scaling covers, where it says so


class _Settings(msgspec.Struct):
    rope_theta: Positive
    rope_type: str | None = None
    type: str = "default"  # the older spelling
    factor: Positive = 1.0
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=0)] | None = None
    partial_rotary_factor: float = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    divisors: list[Positive] | None = None


def read_rope(parameters: dict[str, Any], head_dim: int, max_positions: int) -> Rope:
    settings = msgspec.convert({key: value for key, value in parameters.items() if value is not None}, _Settings)
    if settings.partial_rotary_factor != 1 or head_dim % 2:
        raise InputError("Rotary embeddings over part of a head (partial_rotary_factor) are not supported.")
    kind = settings.rope_type or settings.type
    trained = settings.original_max_position_embeddings or max_positions
    plain = settings.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
    magnitude, reach = 1.0, 0
    if kind == "divided" and len(settings.divisors or ()) == len(plain):  # as GGUF keeps Llama 3's scaling
        return Rope(tuple((plain / np.array(settings.divisors)).tolist()))
    if kind in ("default", "dynamic"):  # dynamic scaling only starts past max_position_embeddings
        slowed = np.zeros_like(plain)
    elif kind == "linear":
        slowed = np.ones_like(plain)
    elif kind == "llama3":
        turns = trained * plain / (2 * math.pi)
        slowed = 1 - np.interp(turns, [settings.low_freq_factor, settings.high_freq_factor], [0, 1])
    elif kind == "yarn":
        slowed, magnitude = _yarn_ramp(settings, head_dim, trained), _yarn_magnitude(settings)
        reach = int(trained * settings.factor)
    else:
        raise InputError(f"RoPE type {kind!r} is not supported; default, dynamic, linear, llama3 and yarn are.")
    return Rope(tuple((plain * (1 - slowed + slowed / settings.factor)).tolist()), magnitude, reach)


def _yarn_ramp(settings: _Settings, head_dim: int, trained: int) -> NDArray[np.float64]:
    """How far each frequency is slowed: not at all if it turned often in training, fully if it hardly did."""
    first, last = (
        head_dim / 2 * math.log(trained / (2 * math.pi * turns), settings.rope_theta)
        for turns in (settings.beta_fast, settings.beta_slow)
    )
    if settings.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_magnitude(settings: _Settings) -> float:
    if settings.attention_factor is not None:
        return settings.attention_factor
    growth = 0.1 * math.log(max(settings.factor, 1))
    if settings.mscale and settings.mscale_all_dim:
        return (1 + growth * settings.mscale) / (1 + growth * settings.mscale_all_dim)
    return 1 + growth
