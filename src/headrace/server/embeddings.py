"""`/v1/embeddings`."""

import base64
from typing import Any, Literal

from headrace.frontend.embedding import Dimensions, EmbeddingJob
from headrace.frontend.job import Json
from headrace.frontend.native import BatchItem
from headrace.frontend.params import parse, split_prompts
from headrace.frontend.service import Service


class EmbeddingRequest(BatchItem, kw_only=True):
    input: Any
    model: str | None = None
    dimensions: Dimensions | None = None
    encoding_format: Literal["float", "base64"] | None = None
    add_special_tokens: bool | None = None
    user: str | None = None


class OpenAiEmbeddingJob(EmbeddingJob):
    def __init__(self, service: Service, body: Any) -> None:
        self._request = request = parse(body, EmbeddingRequest)
        request.lora_path = service.adapters.named_by(request.model) or request.lora_path
        items = ((given, request) for given in split_prompts(request.input, "input")[0])
        super().__init__(service, items, request.dimensions, add_special_tokens=request.add_special_tokens is not False)

    def reply(self) -> Json:
        is_packed = self._request.encoding_format == "base64"
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()
                if is_packed
                else vector.tolist(),
            }
            for index, vector in enumerate(map(self.embedding, self.generations))
        ]
        return {
            "object": "list",
            "model": self._request.lora_path or self.service.name,
            "data": data,
        } | self.prompt_usage()
