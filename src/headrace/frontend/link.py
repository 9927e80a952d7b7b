"""The front end's side of the socket, and the thread or process at its other end."""

import asyncio
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import msgspec

from headrace.engine.messages import Inspect, Output, Outputs, State
from headrace.errors import EngineError, InputError
from headrace.wire import Failed, FromEngine, Reader, Ready, Start, frame

_EXIT_SECONDS = 2.0


class Link(asyncio.Protocol):
    """The engine stops when this socket closes, however that happens, so it is never left behind."""

    def __init__(self, own_process: bool) -> None:
        self.on_output: Callable[[Output], None] = lambda output: None
        self.on_failure: Callable[[Exception], None] = lambda error: None
        self.failure: Exception | None = None
        self._reader: Reader[FromEngine] = Reader(msgspec.msgpack.Decoder(list[FromEngine]))
        self._answers: deque[asyncio.Future[Ready | State]] = deque()
        self._transport: asyncio.Transport | None = None
        self._socket, theirs = socket.socketpair()
        self._engine = _start_process(theirs) if own_process else _start_thread(theirs)

    async def start(self, message: Start) -> "asyncio.Future[Ready]":
        """Set the engine loading. The caller can do its own loading before it awaits the result."""
        self._transport, _ = await asyncio.get_running_loop().create_connection(lambda: self, sock=self._socket)
        return cast("asyncio.Future[Ready]", self._ask(message))

    async def inspect(self, flush_cache: bool = False) -> State:
        return cast(State, await self._ask(Inspect(flush_cache)))

    def send(self, messages: Sequence[msgspec.Struct]) -> None:
        if self.failure:
            raise self.failure.with_traceback(None)
        assert self._transport
        self._transport.write(frame(messages))

    async def close(self) -> None:
        self._fail(EngineError("The engine has been shut down."))
        if self._transport:
            self._transport.abort()
        else:
            self._socket.close()
        if isinstance(self._engine, subprocess.Popen):
            self._engine.kill()  # it holds nothing that needs saving
            self._engine.wait()
        else:
            await asyncio.sleep(0)  # lets the transport close its socket
            self._engine.join(_EXIT_SECONDS)

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            if isinstance(message, Outputs):
                for output in message.outputs:
                    self.on_output(output)
            elif isinstance(message, Failed):
                self._fail(InputError(message.message) if message.is_input_error else EngineError(message.message))
            elif not (answer := self._answers.popleft()).done():
                answer.set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail(EngineError("The engine stopped without a word. The system may have killed it for lack of memory."))

    def _ask(self, message: Start | Inspect) -> "asyncio.Future[Ready | State]":
        self.send([message])
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        return answer

    def _fail(self, error: Exception) -> None:
        if self.failure:
            return
        self.failure = error
        for answer in self._answers:
            if not answer.done():
                answer.set_exception(error)
        self.on_failure(error)


def _start_process(connection: socket.socket) -> "subprocess.Popen[bytes]":
    with connection:
        command = [sys.executable, "-P", "-m", "headrace.worker", str(connection.fileno())]
        # In a session of its own, so that Ctrl-C reaches the front end alone and open requests can finish.
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[connection.fileno()], start_new_session=True
        )


def _start_thread(connection: socket.socket) -> threading.Thread:
    from headrace.worker import serve

    connection.setblocking(True)
    thread = threading.Thread(target=serve, args=(connection,), name="headrace-engine", daemon=True)
    thread.start()
    return thread
