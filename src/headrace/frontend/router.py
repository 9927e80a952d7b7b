"""Choosing a replica for each request, by what it has probably cached and by how much it has to do."""

from collections import OrderedDict

import numpy as np

from headrace.engine.messages import Submit

_BLOCK_TOKENS = 32
_REQUEST_TOKENS = 128  # what an open request counts as, beside the part of its prompt that must be computed


class Router:
    """It remembers what it sent where, and never asks. A wrong guess costs time and nothing else."""

    def __init__(self, replicas: int, cache_tokens: int) -> None:
        self._loads = [0] * replicas
        self._blocks: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(replicas)]
        self._most_blocks = cache_tokens // _BLOCK_TOKENS
        self._open: dict[int, tuple[int, int]] = {}  # request id: its replica and its load

    def assign(self, spec: Submit) -> int:
        blocks = _prefix_hashes(spec) if len(self._loads) > 1 else []
        misses = [sum(block not in known for block in blocks) * _BLOCK_TOKENS for known in self._blocks]
        replica = int(np.argmin(np.add(self._loads, misses)))
        self._open[spec.id] = replica, (load := misses[replica] + _REQUEST_TOKENS)
        self._loads[replica] += load
        known = self._blocks[replica]
        for block in reversed(blocks):  # so that a prefix outlives what follows it, as in the cache
            known[block] = None
            known.move_to_end(block)
        while len(known) > self._most_blocks:
            known.popitem(last=False)
        return replica

    def replica_of(self, request_id: int) -> int:
        return self._open[request_id][0]

    def release(self, request_id: int) -> None:
        replica, load = self._open.pop(request_id)
        self._loads[replica] -= load

    def forget(self) -> None:
        for known in self._blocks:
            known.clear()


def _prefix_hashes(spec: Submit) -> list[int]:
    hashes = [hash((spec.cache_salt, spec.adapter))]
    for end in range(_BLOCK_TOKENS, len(spec.prompt) + 1, _BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *spec.prompt[end - _BLOCK_TOKENS : end])))
    return hashes[1:]
