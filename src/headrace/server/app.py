"""The routes."""

import asyncio
import ipaddress
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from headrace.errors import EngineError, InputError
from headrace.frontend.adapters import Listing
from headrace.frontend.embedding import EncodeJob
from headrace.frontend.job import Job, Json
from headrace.frontend.native import GenerateJob
from headrace.frontend.params import parse
from headrace.frontend.score import ScoreJob
from headrace.frontend.service import Service
from headrace.server.chat_completions import ChatJob
from headrace.server.completions import CompletionJob
from headrace.server.embeddings import OpenAiEmbeddingJob
from headrace.server.http import JobResponse, decode, describe_error, json_response, read_body


class AbortRequest(msgspec.Struct):
    rid: str | None = None
    abort_all: bool = False


class UnloadRequest(msgspec.Struct):
    lora_name: str


def _check_is_local(request: Request) -> None:
    """These routes read the disk and the hub, and nothing else says who may use them."""
    if not request.client or not ipaddress.ip_address(request.client.host).is_loopback or "origin" in request.headers:
        raise HTTPException(403, "Adapters can be changed only from this machine, and not by a web page.")


def build_app(service: Service) -> Starlette:
    started = int(time.time())

    def cards() -> dict[str, Json]:
        common = {"object": "model", "created": started, "owned_by": "headrace"}
        roots = {service.name: service.options.model_path} | service.adapters.paths
        return {
            name: {"id": name, **common, "root": root, "parent": None if name == service.name else service.name}
            | {"max_model_len": service.intake.context_length}
            for name, root in roots.items()
        }

    def generating(build_job: Callable[[Service, Any], Job]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            body = await read_body(request)
            try:
                # In a thread, so that a long prompt's template and tokens do not hold up other clients' streams.
                return JobResponse(await asyncio.to_thread(lambda: build_job(service, decode(body))))
            except RecursionError:
                raise InputError("The request is nested too deeply.") from None

        return endpoint

    async def health(request: Request) -> Response:
        return Response(status_code=503 if service.failure else 200)

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(cards().values())})

    async def model(request: Request) -> Response:
        if not (card := cards().get(request.path_params["name"])):
            raise HTTPException(404, f"There is no such model. This server has {service.name}.")
        return json_response(card)

    async def model_info(request: Request) -> Response:
        return json_response(service.model_info())

    async def server_info(request: Request) -> Response:
        return json_response(await service.server_info())

    async def flush_cache(request: Request) -> Response:
        await service.flush_cache()
        return PlainTextResponse("Cache flushed. Pages that running requests hold are kept.\n")

    async def abort_request(request: Request) -> Response:
        fields = parse(decode(await read_body(request)), AbortRequest)
        if not fields.abort_all and not fields.rid:
            raise InputError("Give a rid, or set abort_all.", "rid")
        service.abort(None if fields.abort_all else fields.rid)
        return Response()

    def adapter_route(change: Callable[[Any], Awaitable[None]]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            status, body = 200, Json()
            try:
                _check_is_local(request)
                await change(decode(await read_body(request)))
            except (InputError, HTTPException) as error:
                status, body = describe_error(error)
            outcome = {"success": not body, "error_message": body.get("message", "")}
            return json_response(body | outcome | {"loaded_adapters": service.adapters.paths}, status)

        return endpoint

    @adapter_route
    async def load_adapter(body: Any) -> None:
        await service.load_adapter(parse(body, Listing))

    @adapter_route
    async def unload_adapter(body: Any) -> None:
        service.adapters.remove(parse(body, UnloadRequest).lora_name)

    async def refuse(request: Request, error: Exception) -> Response:
        status, body = describe_error(error)
        return json_response(body, status)

    routes = [
        Route("/v1/chat/completions", generating(ChatJob), methods=["POST"]),
        Route("/v1/completions", generating(CompletionJob), methods=["POST"]),
        Route("/generate", generating(GenerateJob), methods=["POST", "PUT"]),
        Route("/v1/embeddings", generating(OpenAiEmbeddingJob), methods=["POST"]),
        Route("/encode", generating(EncodeJob), methods=["POST", "PUT"]),
        Route("/v1/score", generating(ScoreJob), methods=["POST"]),
        *(Route(f"{prefix}/load_lora_adapter", load_adapter, methods=["POST"]) for prefix in ("", "/v1")),
        *(Route(f"{prefix}/unload_lora_adapter", unload_adapter, methods=["POST"]) for prefix in ("", "/v1")),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/model_info", model_info),
        Route("/get_model_info", model_info),
        Route("/server_info", server_info),
        Route("/get_server_info", server_info),
        Route("/flush_cache", flush_cache, methods=["GET", "POST"]),
        Route("/abort_request", abort_request, methods=["POST"]),
    ]
    handled = InputError, EngineError, HTTPException, ClientDisconnect
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, refuse))
