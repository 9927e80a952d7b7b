"""Embeddings: SGLang's native `/encode`, which is also the shape of `Engine.encode`, and what OpenAI's route shares."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
import numpy as np

from headrace.engine.step import Floats
from headrace.errors import InputError
from headrace.frontend.generation import Generation
from headrace.frontend.intake import Order
from headrace.frontend.job import Job, Json
from headrace.frontend.native import BatchItem, Prompts, batch_items
from headrace.frontend.params import SharedSampling, parse
from headrace.frontend.service import Service

Dimensions = Annotated[int, msgspec.Meta(gt=0)]


class EmbeddingJob(Job):
    def __init__(
        self,
        service: Service,
        items: Iterable[tuple[str | list[int], BatchItem]],
        dimensions: int | None,
        bounded: bool = True,
        add_special_tokens: bool = True,
    ) -> None:
        intake = service.intake
        if not (pooling := intake.pooling):
            raise InputError("This model generates text. For embeddings, start the engine with --is-embedding.")
        if dimensions and dimensions > service.hidden_size:
            raise InputError(f"This model's embeddings have {service.hidden_size} dimensions.", "dimensions")
        self._dimensions, self._normalises = dimensions, pooling.normalise

        def order(given: str | list[int], item: BatchItem) -> Order:
            prompt = intake.prompt(pooling.prefix + given if isinstance(given, str) else given, add_special_tokens)
            return Order(prompt=prompt, sampling=SharedSampling(), max_tokens=0, pooling=pooling.mode, **item.routing())

        super().__init__(service, intake.generations((order(*pair) for pair in items), bounded), stream=False)

    def embedding(self, generation: Generation) -> Floats:
        if not generation.embedding:
            raise InputError("The request was aborted.")
        vector = np.frombuffer(generation.embedding, np.float32)[: self._dimensions]
        return vector / max(np.linalg.norm(vector), np.float32(1e-12)) if self._normalises else vector


class _Request(Prompts):
    dimensions: Dimensions | None = None


class EncodeJob(EmbeddingJob):
    FIELDS = frozenset((*_Request.__struct_fields__, *BatchItem.__struct_fields__))

    def __init__(self, service: Service, body: Any, bounded: bool = True) -> None:
        request = parse(BatchItem.others_in(body), _Request)
        given, self._is_batch = request.prompts()
        items = zip(given, batch_items(body, len(given), BatchItem), strict=True)
        super().__init__(service, items, request.dimensions, bounded)

    def reply(self) -> Json | list[Json]:
        replies = [
            {
                "embedding": self.embedding(generation).tolist(),
                "meta_info": {
                    "id": generation.name,
                    "finish_reason": {"type": "length", "length": 0},
                    "prompt_tokens": len(generation.prompt.ids),
                    "cached_tokens": generation.cached_tokens,
                    "e2e_latency": generation.seconds,
                },
            }
            for generation in self.generations
        ]
        return replies if self._is_batch else replies[0]
