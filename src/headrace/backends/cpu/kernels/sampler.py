"""Choosing a token from each row of logits, without sorting. An item is one row."""

from typing import Any, NamedTuple

import numpy as np

from headrace.backends.cpu.kernels.pointers import Pointer, kernel
from headrace.backends.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    any_above,
    exp2,
    fma,
    keep_at_least,
    keep_by_bits,
    load,
    maximum,
    splat,
    store,
    top,
    total,
)
from headrace.backends.cpu.layout import PANEL

_ONE_BITS = int(np.float32(1).view(np.int32))


class Sample(NamedTuple):
    logits: Pointer  # of a slice of the rows
    vocab: int
    width: int
    spare: Pointer  # [threads, 2, width]
    first_row: int  # of the slice, in all that follows
    draws: Pointer
    edit_starts: Pointer
    edits: Pointer
    probe_starts: Pointer
    probes: Pointer
    masks: Pointer
    tokens: Pointer
    logprobs: Pointer
    top_width: int
    top_tokens: Pointer
    top_logprobs: Pointer
    probe_logprobs: Pointer


@kernel
def sample(item: int, thread: int, a: Sample) -> None:
    row, logits = a.first_row + item, a.logits + item * a.width
    draw, work = a.draws[row], a.spare + thread * 2 * a.width
    for i in range(a.vocab, a.width):
        logits[i] = -np.inf
    token, best = _argmax(logits, a.width)
    if token < 0:
        a.tokens[row], a.logprobs[row] = -1, np.nan
        return

    if draw.given >= 0:
        token = draw.given
    else:
        mask, is_filtered = (
            a.masks + (draw.mask - 1) * (a.width // 32),
            draw.top_k > 0 or draw.top_p < 1 or draw.min_p > 0,
        )
        # Without the mask first, as the engine may itself try, or rounding could tell the two ways apart.
        masked = draw.mask != 0 and is_filtered
        token = _choose(a, row, logits, work, token, best, mask, masked)
        if draw.mask and not masked and (token < 0 or not mask[token // 32] >> token % 32 & 1):
            token = _choose(a, row, logits, work, token, best, mask, True)
    a.tokens[row] = token

    if draw.top_logprobs >= 0 and token >= 0:
        normaliser = best + np.log(np.float64(_exponentiate(logits, work, a.width, best, 1.0)))
        a.logprobs[row] = logits[token] - normaliser
        for i in range(a.probe_starts[row], a.probe_starts[row + 1]):
            a.probe_logprobs[i] = logits[a.probes[i]] - normaliser
        top_tokens, top_logprobs = a.top_tokens + row * a.top_width, a.top_logprobs + row * a.top_width
        _find_top(logits, a.width, draw.top_logprobs, top_tokens, top_logprobs)
        for i in range(draw.top_logprobs):
            top_logprobs[i] = top_logprobs[i] - normaliser


@kernel
def _choose(
    a: Sample, row: int, logits: Pointer, work: Pointer, token: int, best: float, mask: Pointer, masked: bool
) -> int:
    """`token` and `best` are of the logits as they are."""
    draw, edits = a.draws[row], a.edit_starts[row + 1] - a.edit_starts[row]
    if edits:
        _edit(logits, work, a.width, a.edits + a.edit_starts[row], edits)
        logits = work
    if masked:
        _mask(logits, work, a.width, mask)
        logits = work
    if edits or masked:
        token, best = _argmax(logits, a.width)
    if draw.temperature > 0 and token >= 0:
        _exponentiate(logits, work, a.width, best, draw.temperature)
        token = _race(work, work + a.width, a.width, _threshold(work, a.width, draw), draw.key)
    return token


@kernel
def _argmax(x: Pointer, width: int) -> tuple[int, float]:
    """The first of the largest, or -1 if that is not a finite number."""
    low = high = splat(-np.inf)
    for i in range(0, width, PANEL):
        low, high = maximum(load(x + i), low), maximum(load(x + i + LANES), high)
    best = top(maximum(low, high))
    if np.isfinite(best):
        for i in range(0, width, LANES):
            if any_above(keep_at_least(1.0, load(x + i), best), 0.0):
                for token in range(i, i + LANES):
                    if x[token] == best:
                        return token, best
    return -1, best


@kernel
def _edit(logits: Pointer, out: Pointer, width: int, edits: Pointer, count: int) -> None:
    for i in range(0, width, LANES):
        store(out + i, load(logits + i))
    for i in range(count):
        edit = edits[i]
        logit = logits[edit.token]
        out[edit.token] = (logit / edit.repetition if logit > 0 else logit * edit.repetition) + edit.shift


@kernel
def _mask(logits: Pointer, out: Pointer, width: int, words: Pointer) -> None:
    for i in range(0, width, LANES):
        store(out + i, keep_by_bits(load(logits + i), words[i // 32] >> i % 32))


@kernel
def _exponentiate(logits: Pointer, weights: Pointer, width: int, best: float, temperature: float) -> float:
    """Probabilities, scaled so that the largest is 1. Returns their sum."""
    sums, rate = splat(0), LOG2_E / temperature
    for i in range(0, width, LANES):
        weight = exp2((load(logits + i) - best) * rate)
        store(weights + i, weight)
        sums += weight
    return total(sums)


@kernel
def _threshold(weights: Pointer, width: int, draw: Any) -> np.float32:
    """The least weight that passes top-k, then top-p of what is left, then min-p. Ties are all kept."""
    least = np.float32(0)
    if draw.top_k > 0:
        least = _bisect(weights, width, 0.0, draw.top_k)
    if draw.top_p < 1:
        least = max(least, _bisect(weights, width, 1.0, draw.top_p * _amount(weights, width, 1.0, least)))
    return max(least, draw.min_p)


@kernel
def _bisect(weights: Pointer, width: int, by_weight: float, wanted: float) -> np.float32:
    """The highest bound that still keeps the wanted amount. Positive floats are ordered as their bits are."""
    low, high = 0, _ONE_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if _amount(weights, width, by_weight, np.int32(middle).view(np.float32)) >= wanted:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@kernel
def _amount(weights: Pointer, width: int, by_weight: float, bound: float) -> float:
    """The sum (`by_weight` 1) or the count (0) of the weights from `bound` up."""
    low_sum = high_sum = splat(0)
    for i in range(0, width, PANEL):
        low, high = load(weights + i), load(weights + i + LANES)
        low_sum += keep_at_least(fma(low, by_weight, 1 - by_weight), low, bound)
        high_sum += keep_at_least(fma(high, by_weight, 1 - by_weight), high, bound)
    return total(low_sum + high_sum)


@kernel
def _race(weights: Pointer, uniform: Pointer, width: int, least: float, key: Any) -> int:
    """Gumbel-max, as engine.sampling defines it."""
    low_word, high_word = np.uint32(key), np.uint32(key >> np.uint64(32))
    for token in range(width):
        uniform[token] = np.float32(_noise(token, low_word, high_word)) * np.float32(0.999 / 2**32)
    # A wait is never less than its uniform number, which rules out nearly every token without a logarithm.
    winner, best = -1, 0.0
    for i in range(0, width, LANES):
        if any_above(keep_at_least(load(weights + i), load(weights + i), least), load(uniform + i) * best):
            for token in range(i, i + LANES):
                if weights[token] >= least and weights[token] > uniform[token] * best:
                    score = weights[token] / wait_of(token, key)
                    if score > best:
                        winner, best = token, score
    return winner


@kernel
def wait_of(token: int, key: Any) -> float:
    return -np.log1p(-(_noise(token, np.uint32(key), np.uint32(key >> np.uint64(32))) + 0.5) / 2**32)


@kernel
def _noise(token: int, low_word: Any, high_word: Any) -> Any:
    return _mix(np.uint32(_mix(np.uint32(np.uint32(token) ^ low_word)) + high_word))


@kernel
def _mix(word: Any) -> Any:
    word = np.uint32(np.uint32(word ^ word >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    word = np.uint32(np.uint32(word ^ word >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.uint32(word ^ word >> np.uint32(16))


@kernel
def _find_top(logits: Pointer, width: int, count: int, tokens: Pointer, values: Pointer) -> None:
    """An insertion sort that skips each vector with nothing to insert."""
    for i in range(count):
        tokens[i], values[i] = 0, -np.inf
    for i in range(0, width if count else 0, LANES):
        if any_above(load(logits + i), values[count - 1]):
            for token in range(i, i + LANES):
                if logits[token] > values[count - 1]:
                    place = count - 1
                    while place and logits[token] > values[place - 1]:
                        tokens[place], values[place] = tokens[place - 1], values[place - 1]
                        place -= 1
                    tokens[place], values[place] = token, logits[token]
