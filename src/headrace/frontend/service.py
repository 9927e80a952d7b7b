"""A loaded model, as every interface sees it."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any, Self

import msgspec

import headrace
from headrace.checkpoint.folder import GenerationConfig, declared_eos_ids
from headrace.checkpoint.hub import fetch_adapter
from headrace.checkpoint.peft import read_adapter
from headrace.checkpoint.tensors import dtype_named
from headrace.engine.messages import Abort, Output, State, Submit
from headrace.errors import EngineError, InputError
from headrace.frontend.adapters import Adapters, Listing
from headrace.frontend.engines import Engines
from headrace.frontend.generation import Generation
from headrace.frontend.intake import Intake
from headrace.frontend.router import Router
from headrace.frontend.sources import Sources
from headrace.models.adapters import Adapter, AdapterRoom
from headrace.placement import leads
from headrace.text.tokenizer import Tokenizer
from headrace.wire import Ready


class _Mailbox:
    """Which of a caller's generations have news. A slow reader gets several steps at once, and nothing queues up."""

    def __init__(self) -> None:
        self.changed: dict[int, None] = {}
        self.bell = asyncio.Event()


class Service:
    def __init__(self, sources: Sources, intake: Intake, engines: Engines, ready: Ready) -> None:
        self.options, self.intake, self.stopped = sources.options, intake, engines.ended
        self.name = self.options.served_model_name or self.options.model_path
        self.numerics = "-".join(ready.facts[name] for name in ("device", "kernels", "dtype"))
        self.numerics += (
            "".join(f"-{form}" for form in ready.facts["quantised_as"]) + "-kv8" * self.options.has_8_bit_kv
        )
        self._config, self._model, self._engines, self._ready = sources.config, sources.model, engines, ready
        self.adapters, self.hidden_size = intake.adapters, sources.model.config.hidden_size
        self._replicas = engines.leaders
        self._router = Router(len(self._replicas), ready.capacity.pages * ready.capacity.page_size)
        self._open: dict[int, tuple[Generation, int, _Mailbox]] = {}
        self._has_vocabulary = False
        engines.on_output, engines.on_end = self._deliver, self._wake_all

    @classmethod
    async def start(cls, sources: Sources, own_process: bool) -> Self:
        """Load the tokenizer here while the engines load the weights."""
        options = sources.options
        if not leads(options):
            raise InputError("Only the first machine takes requests. On the others, run `headrace serve`.")
        engines = Engines(sources)
        try:
            await engines.start(own_process)
            tokenizer = Tokenizer(sources.tokenizer_folder) if sources.tokenizer_folder else None
            # Replicas may find different amounts of memory free, and a request must fit whichever it goes to.
            ready = min(await engines.ready(), key=lambda ready: ready.capacity.context_length)
        except BaseException:
            await engines.aclose()
            raise
        eos_ids = declared_eos_ids(sources.config, sources.generation)
        if tokenizer and tokenizer.eos_id is not None:
            eos_ids.add(tokenizer.eos_id)
        defaults = sources.generation if options.sampling_defaults == "model" else GenerationConfig()
        context = ready.capacity.context_length
        adapters = Adapters(options, engines.tell_leaders)
        intake = Intake(tokenizer, sources.vocab_size, context, eos_ids, defaults, options, adapters, sources.pooling)
        service = cls(sources, intake, engines, ready)
        try:
            for listing in sources.adapters:
                await service.load_adapter(listing)
        except BaseException:
            await service.aclose()
            raise
        return service

    async def aclose(self) -> None:
        self.intake.checkers.close()
        await self._engines.aclose()

    async def prepare_for_grammars(self) -> None:
        """Otherwise the first one does it, and the engine stands still for a moment."""
        if self.intake.optional_tokenizer:
            self._send_vocabulary()
            await self._inspect()

    @property
    def failure(self) -> Exception | None:
        return self._engines.failure

    async def run(self, generations: Sequence[Generation]) -> AsyncGenerator[int]:
        """Yield a generation's index whenever it has news, until it is finished. Closing this aborts the rest."""
        mailbox, unfinished = _Mailbox(), len(generations)
        if self.failure:
            raise self.failure.with_traceback(None)
        if not self._has_vocabulary and any(generation.spec.grammar for generation in generations):
            self._send_vocabulary()
        self.adapters.hold(generation.spec.adapter for generation in generations)
        self._send((self._router.assign(generation.spec), generation.spec) for generation in generations)
        self._open |= {generation.spec.id: (generation, index, mailbox) for index, generation in enumerate(generations)}
        try:
            while unfinished:
                await mailbox.bell.wait()
                mailbox.bell.clear()
                for index in list(mailbox.changed):
                    del mailbox.changed[index]
                    if problem := generations[index].problem:
                        raise InputError(problem)
                    if generations[index].finish == "error":
                        raise EngineError("The model's logits are not numbers. Its weights are damaged, or overflow.")
                    unfinished -= bool(generations[index].finish)
                    yield index
                if self.failure and unfinished and not mailbox.changed:
                    raise self.failure.with_traceback(None)
        finally:
            unwanted = [generation.spec.id for generation in generations if generation.spec.id in self._open]
            self._abort(unwanted)
            for id_ in unwanted:
                self._close(id_)

    def abort(self, name: str | None) -> None:
        """End the requests of this name, or all. Their callers get what there is so far."""
        self._abort([id_ for id_, (generation, _, _) in self._open.items() if name in (None, generation.name)])

    async def load_adapter(self, listing: Listing) -> None:
        def read() -> Adapter:
            room, dtype = AdapterRoom.of(self.options), dtype_named(self._ready.facts["dtype"])
            return read_adapter(fetch_adapter(listing.lora_path), self._model, room, dtype, listing.pinned)

        self.adapters.check_room(listing.lora_name)
        self.adapters.add(listing, await asyncio.to_thread(read))
        await self._inspect()  # so that adapters do not pile up in the socket's buffer

    async def flush_cache(self) -> None:
        self._router.forget()
        await self._inspect(flush_cache=True)

    def model_info(self) -> dict[str, Any]:
        return {
            "model_path": self.options.model_path,
            "tokenizer_path": self.options.tokenizer_path or self.options.model_path,
            "served_model_name": self.name,
            "is_generation": not self.options.is_embedding,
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
            "context_length": capacity.context_length,
            "max_req_input_len": capacity.context_length - 1,
            "page_size": capacity.page_size,
            "max_total_num_tokens": capacity.pages * capacity.page_size,
            "max_running_requests": capacity.max_running_requests,
            "chunked_prefill_size": capacity.prefill_tokens,
            "loaded_adapters": self.adapters.paths,
            "internal_states": [msgspec.structs.asdict(state) for state in await self._inspect()],
        }

    async def _inspect(self, flush_cache: bool = False) -> list[State]:
        return await asyncio.gather(*(replica.inspect(flush_cache) for replica in self._replicas))

    def _send(self, messages: Iterable[tuple[int, Submit | Abort]]) -> None:
        """One frame for each replica, so that what arrives together is scheduled together."""
        frames = defaultdict(list)
        for replica, message in messages:
            frames[replica].append(message)
        for replica, frame in frames.items():
            self._replicas[replica].send(frame)

    def _send_vocabulary(self) -> None:
        self._engines.tell_leaders(self.intake.vocabulary())
        self._has_vocabulary = True

    def _abort(self, ids: list[int]) -> None:
        if not self.failure:
            self._send((self._router.replica_of(id_), Abort(id_)) for id_ in ids)

    def _close(self, id_: int) -> None:
        generation, _, _ = self._open.pop(id_)
        self._router.release(id_)
        if generation.spec.adapter:
            self.adapters.release(generation.spec.adapter)

    def _deliver(self, output: Output) -> None:
        if output.id not in self._open:
            return
        generation, index, mailbox = self._open[output.id]
        generation.feed(output)
        if generation.finish:
            if not output.finish:  # a stop string, which the engine knows nothing of
                self._abort([output.id])
            self._close(output.id)
        mailbox.changed[index] = None
        mailbox.bell.set()

    def _wake_all(self) -> None:
        for _, _, mailbox in self._open.values():
            mailbox.bell.set()
