"""`/v1/chat/completions`."""

import bisect
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from headrace.engine.messages import LogprobRequest
from headrace.errors import InputError
from headrace.frontend.chat import Chat, Message, chat_prompt
from headrace.frontend.generation import Generation
from headrace.frontend.job import Json
from headrace.frontend.params import Count, TopCount, parse, refuse
from headrace.frontend.service import Service
from headrace.server.openai import TextJob, TextRequest, ending


class ChatRequest(TextRequest, kw_only=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    functions: list[dict[str, Any]] | None = None
    function_call: Literal["none", "auto"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    modalities: list[str] | None = None
    audio: Any = None
    moderation: Any = None
    web_search_options: Any = None
    store: bool | None = None
    # Labels, and hints about speed or billing. None of them can change an answer.
    metadata: dict[str, Any] | None = None
    prediction: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse(self, ["store"], "the server keeps no completions")
        for name in ("audio", "moderation", "web_search_options"):
            if getattr(self, name) is not None:
                raise InputError(f"{name} is not supported: the server runs a text model and nothing else.", name)
        if set(self.modalities or ()) - {"text"}:
            raise InputError('modalities can only be ["text"].', "modalities")
        for offered, choice in (("tools", "tool_choice"), ("functions", "function_call")):
            chosen = getattr(self, choice) or "auto"
            if chosen != "none" and (chosen != "auto" or getattr(self, offered)):
                raise InputError(
                    f'Function calls are not supported. Leave out {offered}, or set {choice} to "none".', offered
                )
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs set to true.", "top_logprobs")

    def chat(self) -> Chat:
        hints: Json = {name: getattr(self, name) for name in ("reasoning_effort", "verbosity") if getattr(self, name)}
        if self.reasoning_effort:
            hints["enable_thinking"] = self.reasoning_effort != "none"
        return Chat(
            messages=self.messages,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=hints | (self.chat_template_kwargs or {}),
            tools=self.tools or [{"type": "function", "function": function} for function in self.functions or []],
        )


class ChatJob(TextJob):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: Any) -> None:
        request = parse(body, ChatRequest)
        max_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
        logprobs = LogprobRequest(top=request.top_logprobs or 0) if request.logprobs else None
        order = request.order(chat_prompt(service.intake, request.chat()), request.n or 1, max_tokens, logprobs)
        super().__init__(service, request, service.intake.generations([order]), order.samples)
        if request.service_tier:
            self._header["service_tier"] = "default"
        self._sent: dict[int, tuple[int, int]] = {}

    def reply(self) -> Json:
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": generation.text, "refusal": None},
                "logprobs": self._logprobs(generation, 0, _content_tokens(generation)),
                **ending(generation),
            }
            for index, generation in enumerate(self.generations)
        ]
        return self.whole(choices)

    def news(self, index: int) -> Iterator[Json]:
        generation, blank = self.generations[index], {"index": index, "logprobs": None, "finish_reason": None}
        if index not in self._sent:
            yield self.chunk(blank | {"delta": {"role": "assistant", "content": ""}})
        characters, tokens = self._sent.get(index, (0, 0))
        _, shown = self._sent[index] = len(generation.text), _content_tokens(generation)
        if len(generation.text) > characters or (shown > tokens and generation.spec.logprobs):
            logprobs = self._logprobs(generation, tokens, shown)
            yield self.chunk(blank | {"delta": {"content": generation.text[characters:]}, "logprobs": logprobs})
        if generation.finish:
            yield self.chunk(blank | {"delta": {}} | ending(generation))

    def _logprobs(self, generation: Generation, first: int, end: int) -> Json | None:
        if not generation.spec.logprobs:
            return None

        def entry(logprob: float, token: int) -> Json:
            data = self.service.intake.tokenizer.token_bytes(token)
            return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}

        content = [
            entry(score.logprob, token) | {"top_logprobs": [entry(*pair) for pair in score.top]}
            for token, score in zip(generation.tokens[first:end], generation.scores[first:end], strict=True)
        ]
        return {"content": content, "refusal": None}


def _content_tokens(generation: Generation) -> int:
    """How many tokens belong to the message so far. Logprobs cover those, and not the ones that stopped it."""
    if generation.finish and not isinstance(generation.matched, str):
        return len(generation.tokens) - (generation.finish == "stop")
    return bisect.bisect_left(generation.offsets, len(generation.text))
