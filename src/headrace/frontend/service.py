"""A loaded model, as every interface sees it."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self

import msgspec

import headrace
from headrace.checkpoint.folder import GenerationConfig, declared_eos_ids
from headrace.engine.messages import Abort, Output
from headrace.errors import EngineError
from headrace.frontend.generation import Generation
from headrace.frontend.intake import Intake
from headrace.frontend.link import Link
from headrace.frontend.sources import Sources
from headrace.options import Options
from headrace.text.tokenizer import Tokenizer
from headrace.wire import Ready, Start


class _Mailbox:
    """Which of a caller's generations have news. A slow reader gets several steps at once, and nothing queues up."""

    def __init__(self) -> None:
        self.changed: dict[int, None] = {}
        self.bell = asyncio.Event()


class Service:
    def __init__(self, options: Options, config: dict[str, Any], intake: Intake, link: Link, ready: Ready) -> None:
        self.options, self.intake = options, intake
        self.name = options.served_model_name or options.model_path
        self.numerics = f"{ready.facts['cpu_isa']}-{ready.facts['dtype']}"  # seeded output repeats while this does
        self.stopped = asyncio.Event()
        self._config, self._link, self._ready = config, link, ready
        self._open: dict[int, tuple[Generation, int, _Mailbox]] = {}
        link.on_output, link.on_failure = self._deliver, self._fail

    @classmethod
    async def start(cls, sources: Sources, own_process: bool) -> Self:
        """Load the tokenizer here while the engine loads the weights."""
        options, link, loading = sources.options, Link(own_process), None
        try:
            loading = await link.start(Start(options, str(sources.folder)))
            tokenizer = Tokenizer(sources.tokenizer_folder) if sources.tokenizer_folder else None
            ready = await loading
        except BaseException:
            if loading:
                loading.cancel()
            await link.close()
            raise
        eos_ids = declared_eos_ids(sources.config, sources.generation)
        if tokenizer and tokenizer.eos_id is not None:
            eos_ids.add(tokenizer.eos_id)
        defaults = sources.generation if options.sampling_defaults == "model" else GenerationConfig()
        context = ready.capacity.context_length
        intake = Intake(tokenizer, sources.vocab_size, context, eos_ids, defaults, options.random_seed)
        return cls(options, sources.config, intake, link, ready)

    async def aclose(self) -> None:
        await self._link.close()

    @property
    def failure(self) -> Exception | None:
        return self._link.failure

    async def run(self, generations: Sequence[Generation]) -> AsyncGenerator[int]:
        """Yield a generation's index whenever it has news, until it is finished. Closing this aborts the rest."""
        mailbox, unfinished = _Mailbox(), len(generations)
        self._link.send([generation.spec for generation in generations])
        self._open |= {generation.spec.id: (generation, index, mailbox) for index, generation in enumerate(generations)}
        try:
            while unfinished:
                await mailbox.bell.wait()
                mailbox.bell.clear()
                for index in list(mailbox.changed):
                    del mailbox.changed[index]
                    if generations[index].finish == "error":
                        raise EngineError("The model's logits are not numbers. Its weights are damaged, or overflow.")
                    unfinished -= bool(generations[index].finish)
                    yield index
                if self.failure and unfinished and not mailbox.changed:
                    raise self.failure.with_traceback(None)
        finally:
            self._abort([generation.spec.id for generation in generations if self._open.pop(generation.spec.id, None)])

    def abort(self, name: str | None) -> None:
        """End the requests of this name, or all. Their callers get what there is so far."""
        self._abort([id_ for id_, (generation, _, _) in self._open.items() if name in (None, generation.name)])

    async def flush_cache(self) -> None:
        await self._link.inspect(flush_cache=True)

    def model_info(self) -> dict[str, Any]:
        return {
            "model_path": self.options.model_path,
            "tokenizer_path": self.options.tokenizer_path or self.options.model_path,
            "served_model_name": self.name,
            "is_generation": True,
            "model_type": self._config.get("model_type"),
            "architectures": self._config.get("architectures"),
            "has_image_understanding": False,
        }

    async def server_info(self) -> dict[str, Any]:
        capacity = self._ready.capacity
        return {
            **dataclasses.asdict(self.options),
            **self.model_info(),
            **self._ready.facts,
            "status": "ready",
            "version": headrace.__version__,
            "tp_size": 1,
            "dp_size": 1,
            "context_length": capacity.context_length,
            "max_req_input_len": capacity.context_length - 1,
            "page_size": capacity.page_size,
            "max_total_num_tokens": capacity.pages * capacity.page_size,
            "max_running_requests": capacity.max_running_requests,
            "chunked_prefill_size": capacity.prefill_tokens,
            "internal_states": [msgspec.structs.asdict(await self._link.inspect())],
        }

    def _abort(self, ids: list[int]) -> None:
        if ids:
            with contextlib.suppress(EngineError):
                self._link.send([Abort(id_) for id_ in ids])

    def _deliver(self, output: Output) -> None:
        if output.id not in self._open:
            return
        generation, index, mailbox = self._open[output.id]
        generation.feed(output)
        if generation.finish:
            del self._open[output.id]
            if not output.finish:  # a stop string, which the engine knows nothing of
                self._abort([output.id])
        mailbox.changed[index] = None
        mailbox.bell.set()

    def _fail(self, error: Exception) -> None:
        self.stopped.set()
        for _, _, mailbox in self._open.values():
            mailbox.bell.set()
