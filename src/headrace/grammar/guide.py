"""One request's place in its grammar. llguidance raises nothing, so its error state is looked at after every call."""

import re
import time
from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from headrace.engine.messages import FinishReason, Vocabulary
from headrace.engine.step import Ints

_LIMITS = LLParserLimits(verbose_errors=False)
# A small model can fall into these for ever. Where the grammar allows anything else, they must end.
_LONG_RUN = re.compile(rb"(?:(?P<digits>\d{20}|\d[eE][-+]?\d{3})|(?P<blanks>\s{32}))\Z")
_TAIL_BYTES = 32


class Lexicon:
    """What all guides share."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.size, larger = vocabulary.size, max(vocabulary.size, vocabulary.tokenizer_size)
        self.tokenizer = LLTokenizer(vocabulary.tokenizer, larger, vocabulary.end_ids)
        self.end_ids = frozenset(vocabulary.end_ids)
        self.pieces = [self.tokenizer.decode_bytes([token]) for token in range(larger)]
        self.enders = {
            "digits": self._mask(lambda piece: not piece[:1].isdigit()),
            "blanks": self._mask(lambda piece: not piece.isspace()),
        }
        self.letter = self._mask(lambda piece: piece == b"a")

    def compile(self, grammar: str) -> LLMatcher:
        """Lets other threads run."""
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)

    def _mask(self, is_allowed: Callable[[bytes], bool]) -> Ints:
        bits = np.zeros(len(self.pieces) + -len(self.pieces) % 32, np.bool_)
        bits[: len(self.pieces)] = list(map(is_allowed, self.pieces))
        return np.packbits(bits, bitorder="little").view(np.int32)


class GrammarGuide:
    def __init__(self, lexicon: Lexicon, matcher: LLMatcher, tail: bytes = b"") -> None:
        self._lexicon, self._matcher, self._tail = lexicon, matcher, tail
        self._problem, self.mask_seconds = "", 0.0
        self.ending: FinishReason | None = None

    @property
    def problem(self) -> str | None:
        problem = self._problem or self._matcher.get_error().replace("<non-verbose/>", "")
        return f"The constraint cannot be enforced: {' '.join(problem.split())[:300].rstrip('.')}." if problem else None

    def advance(self, token: int | None) -> list[int]:
        forced: list[int] = []
        if token in self._lexicon.end_ids:
            self.ending = "stop"
        else:
            self._consume([] if token is None else [token])
            if not self._matcher.is_stopped():
                self._consume(forced := self._matcher.compute_ff_tokens())
            if max(forced, default=0) >= self._lexicon.size:
                self._problem, forced = f"it needs the token {max(forced)}, which the model does not have", []
            self.ending = "complete" if self._matcher.is_stopped() else None
        if self.problem:
            self.ending = "error"
        return forced

    def mask(self, guesses: Sequence[int] = ()) -> Ints:
        if guesses:
            # A copy, since rolling back breaks some grammars. An illegal guess spoils it, and is never followed.
            fork = GrammarGuide(self._lexicon, self._matcher.deep_copy(), self._tail)
            fork._consume(list(guesses))
            return fork.mask()
        began, mask = time.perf_counter(), np.empty_like(self._lexicon.letter)
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        self.mask_seconds = time.perf_counter() - began
        # Where a letter may follow, this is free text, and a long run in it is the model's own business.
        if (run := _LONG_RUN.search(self._tail)) and not (mask & self._lexicon.letter).any():
            ending_it: Ints = mask & self._lexicon.enders[str(run.lastgroup)]
            mask = ending_it if ending_it.any() else mask
        return mask[: -(-self._lexicon.size // 32)]

    def surely_allows(self, token: int) -> bool:
        # Where bytes are forced, the mask also insists on the tokenizer's own way to split them.
        is_usual = token >= 0 and token not in self._lexicon.end_ids and not _LONG_RUN.search(self._tail)
        return is_usual and not self._matcher.compute_ff_bytes() and self._matcher.validate_tokens([token]) == 1

    def _consume(self, tokens: list[int]) -> None:
        if tokens:
            self._matcher.consume_tokens(tokens)
            self._tail = (self._tail + b"".join(map(self._lexicon.pieces.__getitem__, tokens)))[-_TAIL_BYTES:]
