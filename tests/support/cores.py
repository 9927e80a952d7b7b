"""The engine's loop, driven directly: on a real back end, or on a fake one in which any wrong slot shows."""

import contextlib
import random
import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from headrace.drafts.opening import open_drafter
from headrace.engine.batch import Trees
from headrace.engine.core import Core
from headrace.engine.messages import Output
from headrace.engine.scheduler import Capacity
from headrace.engine.step import NO_ADAPTER, Samples
from headrace.frontend.sources import fetch_sources
from headrace.options import Options
from headrace.workshop.lockstep import leading

FAKE_VOCAB = 4


class Tree(NamedTuple):
    """Guess i is node i + 1."""

    tokens: list[int]
    parents: list[int]

    def paths(self):
        """For each guess, the nodes from below the root down to itself."""
        paths = [[]]
        for node, parent in enumerate(self.parents, start=1):
            paths.append([*paths[parent], node])
        return paths[1:]


def as_trees(by_span):
    if not by_span:
        return None
    (tokens, parents), ancestors = np.zeros((2, len(by_span), 64), np.int32), np.zeros((len(by_span), 64), np.uint64)
    for row, tree in enumerate(by_span.values()):
        nodes = np.s_[row, 1 : len(tree.tokens) + 1]
        tokens[nodes], parents[nodes] = tree
        ancestors[nodes] = [sum(1 << node for node in (0, *path)) for path in tree.paths()]
    counts = np.array([len(tree.tokens) for tree in by_span.values()])
    return Trees(np.array(list(by_span)), counts, tokens, parents, ancestors)


class Scripted:
    """A drafter that has a function from a request's tokens to its tree, and no budget."""

    top_guesses = 0

    def __init__(self, tree_after):
        self._tree_after = tree_after

    def guess(self, occasion):
        state, spare, trees = occasion.state, occasion.spare_tokens, {}
        for span, row in enumerate(occasion.rows):
            if state.computed[row] + occasion.counts[span] == (known := state.known[row]):
                tokens, parents = self._tree_after(state.tokens[row, :known])
                wanted = min(len(tokens), 63, spare, occasion.context_length - known)
                if count := occasion.reserve(np.array([row]), np.array([wanted]))[0]:
                    trees[span], spare = Tree(tokens[:count], parents[:count]), spare - count
        return as_trees(trees)

    def learn(self, *_):
        pass


class Driver:
    def __init__(self, backend, capacity, drafter=None):
        self.backend, self.capacity = backend, capacity
        self.core = Core(backend, capacity, self._collect, Scripted(drafter) if callable(drafter) else drafter)
        self.results = defaultdict(lambda: Output(-1))
        self.finished = []

    def _collect(self, outputs):
        for output in outputs:
            result = self.results[output.id]
            assert result.finish is None, "nothing may follow a finish"
            result.embedding += output.embedding
            result.origins += output.origins
            result.guesses += output.guesses
            result.tokens += output.tokens
            result.scores += output.scores
            result.prompt_scores += output.prompt_scores
            result.finish, result.cached_tokens, result.preemptions = (
                output.finish,
                output.cached_tokens,
                output.preemptions,
            )
            if output.finish:
                self.finished.append(output.id)

    def turn(self):
        self.core.turn()
        state = self.core.state()
        assert state.free_pages + state.cached_pages + state.used_pages == self.capacity.pages

    def run(self, *specs, preempt_every=None):
        for spec in specs:
            self.results.pop(spec.id, None)
            self.core.submit(spec)
        for turn in range(1, 100_000):
            if not self.core.busy:
                return [self.results[spec.id] for spec in specs]
            self.turn()
            if preempt_every and turn % preempt_every == 0 and len(self.core.scheduler.running):
                self.core.scheduler.preempt_youngest()
        raise AssertionError("the engine makes no progress")


@contextlib.contextmanager
def real_driver(folder, drafter=None, **flags):
    """The engine's own drafter is there only if a flag asks for it."""
    with leading(fetch_sources(Options(str(folder), **{"speculative_algorithm": "NONE"} | flags))) as opened:
        driver = Driver(opened.backend, opened.capacity, drafter or open_drafter(opened))
        driver.opened = opened
        yield driver


def fake_driver(drafter=None, **sizes):
    defaults = {"context_length": 256, "page_size": 4, "pages": 512, "max_running_requests": 16, "prefill_tokens": 16}
    capacity = Capacity(**defaults | sizes)
    return Driver(HashBackend(capacity), capacity, drafter)


def digest(tokens):
    """What HashBackend stores for the last of these tokens."""
    seen = []
    for position, token in enumerate(tokens):
        seen.append(hash((token, position, *seen)))
    return seen[-1]


def fake_logprob(state):
    return -float(state % 1009)


def fake_choice(state, mask=-1):
    return next(token for place in range(FAKE_VOCAB) if mask >> (token := (state + place) % FAKE_VOCAB) & 1)


class ToyGuide:
    """No token follows itself, a 1 forces a run that depends on the length so far, and 20 tokens are complete."""

    mask_seconds, problem = 1.0, None

    def __init__(self):
        self.tokens, self.ending = [], None

    def advance(self, token):
        self.tokens += [] if token is None else [token]
        forced = [2, 0, 3, 2, 3, 2][: (len(self.tokens) + 2) % 7] if token in (None, 1) else []
        self.tokens += forced
        self.ending = "complete" if len(self.tokens) >= 20 else None
        return forced

    def mask(self, guesses=()):
        return np.array([~(1 << [*self.tokens, *guesses][-1])], np.int32)

    def surely_allows(self, token):
        return token != self.tokens[-1]


class HashBackend:
    """A token's "KV" is a hash of itself and of every entry that it sees, and the next token follows from that."""

    def __init__(self, capacity):
        self._capacity = capacity
        self._pool = [None] * (capacity.pages * capacity.page_size)
        self.steps, self._in_a_pass, self._adapters = [], False, {NO_ADAPTER: 0}

    def forward(self, step):
        size, states = self._capacity.page_size, []
        assert len(step.tokens) <= self._capacity.step_tokens
        assert len(set(step.slots.tolist())) == len(step.slots)
        for span, table in enumerate(step.page_table.tolist()):
            first, end = step.span_starts[span : span + 2].tolist()
            cached, guesses = int(step.span_cached[span]), int(step.span_guesses[span])
            adapter = self._adapters[step.span_adapters[span]]
            root = cached + end - first - guesses - 1
            for entry, index in enumerate(range(first, end), start=cached):
                visible = list(range(min(entry, root)))
                if entry > root:
                    visible += [root + node for node in range(entry - root) if int(step.ancestors[index]) >> node & 1]
                seen = [self._pool[table[other // size] * size + other % size] for other in visible]
                assert step.slots[index] == table[entry // size] * size + entry % size
                states.append(hash((int(step.tokens[index]) + adapter, int(step.positions[index]), *seen)))
                self._pool[step.slots[index]] = states[-1]
        self._states = [states[row] for row in step.logit_rows]
        self.steps.append(step)
        self._in_a_pass = True

    def sample(self, draws):
        self._in_a_pass = False
        samples = Samples.empty(draws)
        for row, state in enumerate(self._states):
            given = draws.rows["given"][row]
            mask = draws.masks[index - 1, 0] if (index := draws.rows["mask"][row]) else -1
            samples.tokens[row] = given if given >= 0 else fake_choice(state, mask)
            samples.logprobs[row] = fake_logprob(state)
        return samples

    def seat_adapter(self, slot, adapter):
        assert not self._in_a_pass
        self._adapters[slot] = zlib.crc32(adapter.key.encode())

    def copy_kv(self, sources, targets):
        assert not self._in_a_pass
        for source, target in zip(sources, targets, strict=True):
            self._pool[target] = self._pool[source]


def random_tree(generator, vocab, nodes, truth=()):
    """A random tree, in which as much of `truth` as chance allows lies along some path."""
    tokens, parents, tip, depth = [], [], 0, 0
    for node in range(1, nodes + 1):
        if depth < len(truth) and generator.random() < 0.4:
            tokens.append(truth[depth])
            parents.append(tip)
            tip, depth = node, depth + 1
        else:
            tokens.append(generator.randrange(vocab))
            parents.append(generator.randrange(node))
    return Tree(tokens, parents)


def knowing_drafter(sequences, vocab, seed=0, most_nodes=70):
    """Hides the true continuation among wrong guesses."""
    generator = random.Random(seed)

    def draft(tokens):
        truth = next((s[len(tokens) :] for s in sequences if np.array_equal(s[: len(tokens)], tokens)), ())
        return random_tree(generator, vocab, generator.randrange(most_nodes), truth)

    return draft
