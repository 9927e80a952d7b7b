"""How many tokens a step a draft model yields alone, in the real engine, when a whole tree costs nothing."""

from headrace.backends.setup import Opened
from headrace.drafts.opening import open_drafter
from headrace.engine.core import Core
from headrace.engine.messages import DRAFTED, Output, Submit
from headrace.terminal import progress_bar


def tokens_a_step(opened: Opened, prompts: list[list[int]], most_tokens: int, stop_ids: list[int]) -> list[float]:
    """Of greedy answers: with nothing cached, and with each prompt in the prefix cache."""
    drafter, outputs = open_drafter(opened, only_the_model=True, is_free=True), list[Output]()
    assert drafter
    core, rates = Core(opened.backend, opened.capacity, outputs.extend, drafter), []
    with progress_bar("Judging", 2 * len(prompts)) as advance:
        for _ in ("cold", "cached"):
            for number, prompt in enumerate(prompts):
                core.submit(Submit(number, prompt, most_tokens, stop_ids=stop_ids, cache_salt=str(number)))
                while core.busy:
                    core.turn()
                advance(1)
            origins = "".join(output.origins for output in outputs)
            rates.append(len(origins) / (len(origins) - origins.count(DRAFTED)))
            outputs.clear()
            drafter.forget()
    return rates
