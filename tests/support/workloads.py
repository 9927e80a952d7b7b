"""Requests that share prefixes of awkward lengths and use every sampling feature."""

import random

from headrace.engine.messages import LogprobRequest, Sampling, Submit
from tests.support.checkpoints import VOCAB


def requests():
    generator = random.Random(0)
    stem = generator.choices(range(VOCAB), k=600)
    samplings = [
        Sampling(),
        Sampling(seed=1, temperature=1.0),
        Sampling(seed=2, temperature=0.8, top_k=40, top_p=0.9, min_p=0.01),
        Sampling(seed=3, temperature=1.2, frequency_penalty=0.7, presence_penalty=0.4, repetition_penalty=1.3),
        Sampling(repetition_penalty=1.5, logit_bias={5: 3.0}),
    ]
    return [
        Submit(
            id_,
            stem[:shared] + generator.choices(range(VOCAB), k=1 + id_),
            max_tokens=45,
            min_tokens=30,
            stop_ids=list(range(20)) if id_ % 3 == 0 else [VOCAB - 1],
            sampling=samplings[id_ % len(samplings)],
            logprobs=LogprobRequest(top=3, prompt_from=max(shared - 40, 1) if id_ % 4 == 1 else None),
        )
        for id_, shared in enumerate([0, 30, 31, 230, 240, 255, 490, 500, 600, 600])
    ]
