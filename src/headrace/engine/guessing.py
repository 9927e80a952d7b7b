"""What the engine asks of a drafter. Whatever one guesses, the output is the same."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from headrace.engine.batch import Batch, Trees
from headrace.engine.request import Indices, Rows
from headrace.engine.step import Ints, Samples


class Occasion(NamedTuple):
    """A step that is about to be packed. Only a span that reaches its last known token can have a tree."""

    state: Rows
    rows: Indices  # [spans]
    counts: Ints  # [spans], of known tokens
    spare_tokens: int
    context_length: int
    reserve: Callable[[Indices, Indices], Indices]  # finds pages for some rows' guesses, and says how many have one


class Drafter(Protocol):
    top_guesses: int  # how many of its best tokens each row of this step is to give

    def guess(self, occasion: Occasion) -> Trees | None:
        """No pass is under way, so it may run some of its own."""

    def learn(self, state: Rows, batch: Batch, samples: Samples, forced: dict[int, int]) -> None:
        """After the commit. `forced` says, by row, how many of the new tokens a grammar forced."""

    def forget(self) -> None: ...
