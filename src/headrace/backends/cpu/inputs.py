"""The fixed arrays that a recorded program reads each step from."""

import math

import numpy as np

from headrace.backends.cpu.layout import PAGE_SIZE, zeros
from headrace.backends.cpu.program import counter
from headrace.engine.scheduler import Capacity
from headrace.engine.step import NO_ADAPTER, Ints, Step


class StepInputs:
    def __init__(self, capacity: Capacity, recalls_states: bool) -> None:
        tokens, spans = capacity.step_tokens, capacity.max_running_requests
        self.token_count, self.span_count, self.table_width, self.slice_count = (counter() for _ in range(4))
        self.tokens, self.positions, self.slots = np.zeros((3, tokens), np.int32)
        self.adapters, self.adapted_count = np.full(tokens, NO_ADAPTER, np.int32), counter()
        self._has_slots, self._recalls_states = bool(capacity.adapter_slots), recalls_states
        self.state_slots = np.zeros((2, tokens), np.int32)
        self.ancestors = np.zeros(tokens, np.uint64)
        self.span_starts, self.span_cached, self.span_guesses = np.zeros((3, spans + 1), np.int32)
        self.page_table = zeros(spans * math.ceil(capacity.context_length / PAGE_SIZE), np.int32)
        self.run_count, self.shared_runs = counter(), np.zeros((spans, 3), np.int32)
        self.sparse_count, self.sparse_tokens = counter(), np.zeros((tokens, 3), np.int32)
        self.dense_ends, self._may_be_sparse = np.zeros(spans, np.int32), bool(capacity.sparse_from)
        self.context_length = capacity.context_length
        self.slice = np.zeros(capacity.logit_rows, np.int32)

    def fill(self, step: Step) -> None:
        tokens, (spans, table_width) = len(step.tokens), step.page_table.shape
        self.token_count[0], self.span_count[0], self.table_width[0] = tokens, spans, table_width
        self.tokens[:tokens] = step.tokens
        self.positions[:tokens] = step.positions
        self.slots[:tokens] = step.slots
        self.ancestors[:tokens] = step.ancestors
        self.span_starts[: spans + 1] = step.span_starts
        self.span_cached[:spans] = step.span_cached
        self.span_guesses[:spans] = step.span_guesses
        self.page_table[: spans * table_width] = step.page_table.ravel()
        self.run_count[0] = len(step.shared_runs)
        self.shared_runs[: len(step.shared_runs)] = step.shared_runs
        if self._may_be_sparse:
            self.sparse_count[0] = len(sparse := step.sparse_tokens())
            self.sparse_tokens[: len(sparse)], self.dense_ends[:spans] = sparse, step.dense_ends()
        if self._recalls_states:
            self.state_slots[:, :tokens] = step.draft_slots()
        if self._has_slots:
            self.adapters[:tokens] = step.span_adapters.repeat(np.diff(step.span_starts))
            self.adapted_count[0] = tokens * (step.span_adapters.max() > NO_ADAPTER)

    def choose_slice(self, logit_rows: Ints) -> None:
        self.slice_count[0] = len(logit_rows)
        self.slice[: len(logit_rows)] = logit_rows
