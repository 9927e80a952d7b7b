"""Putting a drafter together on a back end that has been opened."""

import hashlib

from headrace.backends.setup import Opened, Setup
from headrace.drafts import layout
from headrace.drafts.adviser import Adviser
from headrace.drafts.curve import Curve, FixedPrice
from headrace.drafts.nursery import Nursery
from headrace.drafts.speculator import Ceilings, Speculator
from headrace.drafts.table import FirstGuesses, first_guesses
from headrace.engine.step import MAX_TREE_NODES
from headrace.plan.trials import Trials

_USUAL_PASSES, _USUAL_WIDTH = 8, 12
_LEAST_CHANCE = 0.004
_SAMPLED_ROWS = 4


def open_drafter(opened: Opened, only_the_model: bool = False, is_free: bool = False) -> Speculator | None:
    """On rank 0, before any request. To judge a draft model, it can be left alone, and given trees for nothing."""
    setup, options, capacity = opened.setup, opened.setup.options, opened.capacity
    if not (options.drafts and opened.costs):
        return None
    table = FirstGuesses.empty(vocab_size := setup.model.config.vocab_size)
    if not only_the_model and (is_free or options.load_format != "dummy"):  # whose guesses would mean nothing
        table = first_guesses(Trials(opened.backend, capacity, vocab_size), _identity(setup), setup.await_quiet)
    sources = range(0 if only_the_model else layout.ADVICE)
    width, depth = options.speculative_eagle_topk, options.speculative_num_steps
    nursery = Nursery(capacity.max_running_requests, table, sources, min(width or layout.WIDTH, layout.WIDTH))
    adviser = None
    if setup.draft and opened.draft_costs:
        draft, curve = setup.draft, FixedPrice(1e-30) if is_free else Curve(opened.draft_costs, setup.draft.model)
        sizes = depth or _USUAL_PASSES, width or _USUAL_WIDTH
        adviser = Adviser(nursery, opened.drafting, draft.model, draft.token_ids, curve, *sizes)
    ceilings = Ceilings(
        options.speculative_num_draft_tokens - 1, depth or MAX_TREE_NODES, 0 if is_free else _LEAST_CHANCE
    )
    return Speculator(nursery, FixedPrice(1e3) if is_free else Curve(opened.costs, setup.model), ceilings, adviser)


def _identity(setup: Setup) -> tuple[str, str]:
    """The config, and the first rows of the last layer's weights, which any training changes."""
    digest = hashlib.sha256()
    for weight in (setup.model.table.outer["head"], *setup.model.table.layers[-1].values()):
        part = weight.parts[0].matrix(0)
        index = (slice(0, _SAMPLED_ROWS), slice(None))[-len(part.axes) :]
        digest.update(setup.source.read(part, index).astype("f4").tobytes())
    return repr(setup.model.config), digest.hexdigest()
