"""`/v1/score` and `Engine.score`: how likely each of some tokens is to follow a query and an item."""

from typing import Annotated, Any

import msgspec
import numpy as np

from headrace.engine.messages import LogprobRequest
from headrace.errors import InputError
from headrace.frontend.intake import Order
from headrace.frontend.job import Job, Json
from headrace.frontend.native import BatchItem
from headrace.frontend.params import MAX_LISTED_TOKENS, SharedSampling, parse, split_prompts
from headrace.frontend.service import Service


class _Request(BatchItem, kw_only=True):
    query: Any
    items: Any
    label_token_ids: Annotated[list[int], msgspec.Meta(min_length=1, max_length=MAX_LISTED_TOKENS)]
    apply_softmax: bool = False
    item_first: bool = False
    model: str | None = None


class ScoreJob(Job):
    FIELDS = frozenset(_Request.__struct_fields__)

    def __init__(self, service: Service, body: Any, bounded: bool = True) -> None:
        self._request = request = parse(body, _Request)
        request.lora_path = service.adapters.named_by(request.model) or request.lora_path
        intake, (items, _) = service.intake, split_prompts(request.items, "items")
        split_prompts([request.query], "query")
        intake.check_ids(request.label_token_ids, "label_token_ids")

        def order(item: Any) -> Order:
            if type(item) is not type(request.query):
                raise InputError("query and items must both be text, or both token ids.", "items")
            first, second = (item, request.query) if request.item_first else (request.query, item)
            prompt = intake.prompt(first + second)
            wanted = LogprobRequest(probes=request.label_token_ids)
            sampling = SharedSampling(temperature=0)
            return Order(prompt=prompt, sampling=sampling, max_tokens=1, logprobs=wanted, **request.routing())

        super().__init__(service, intake.generations(map(order, items), bounded), stream=False)

    def reply(self) -> Json:
        if not all(generation.scores for generation in self.generations):
            raise InputError("The request was aborted.")
        logprobs = np.array([generation.scores[0].probes for generation in self.generations])
        if self._request.apply_softmax:
            logprobs -= np.logaddexp.reduce(logprobs, axis=1, keepdims=True)
        return {
            "object": "scoring",
            "model": self.service.name,
            "scores": np.exp(logprobs).tolist(),
        } | self.prompt_usage()
