"""The engine's side of the socket: load the model, then turn the loop until the front end goes away.

A server runs this as a process, and `headrace.Engine` as a thread.
"""

import contextlib
import logging
import socket
import sys
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from headrace import host
from headrace.backends.cpu.backend import CpuBackend, footprint
from headrace.backends.cpu.isa import active_isa
from headrace.checkpoint.folder import parse_object, read_config
from headrace.checkpoint.tensors import DummyTensors, Safetensors, TensorSource, dtype_named
from headrace.engine.core import Core
from headrace.engine.messages import Abort, Inspect, Outputs, Submit
from headrace.engine.step import Backend
from headrace.errors import InputError
from headrace.models import build_model
from headrace.options import Options
from headrace.plan.memory import describe, plan_capacity
from headrace.terminal import configure_logging
from headrace.wire import Failed, Reader, Ready, Start, ToEngine, frame

log = logging.getLogger("headrace.worker")


def load(options: Options, folder: Path) -> tuple[Backend, Ready]:
    config = read_config(folder, parse_object(options.json_model_override_args, "--json-model-override-args"))
    model = build_model(config)
    source: TensorSource
    if options.load_format == "dummy":
        source = DummyTensors(dtype_named(config.get("torch_dtype") or config.get("dtype") or "bfloat16"))
    else:
        source = Safetensors(folder, model)
    dtype: np.dtype[Any] = source.dtype if options.dtype == "auto" else dtype_named(options.dtype)
    device = footprint(model, dtype)
    capacity = plan_capacity(options, model.max_positions, device)
    threads, isa = options.threads or host.usable_cores(), active_isa().name
    log.info("Loading %s in %s on %d CPU threads (%s).", options.model_path, dtype, threads, isa)
    log.info("%s", describe(capacity, device))
    facts = {
        "device": "cpu",
        "cpu_isa": isa,
        "threads": threads,
        "dtype": str(dtype),
        "weights_bytes": device.weights_bytes,
        "kv_cache_bytes": capacity.pages * device.page_bytes,
    }
    return CpuBackend(model, source, dtype, capacity, threads), Ready(capacity, facts)


class _Peer:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader: Reader[ToEngine] = Reader(msgspec.msgpack.Decoder(list[ToEngine]))

    def send(self, message: msgspec.Struct) -> None:
        self._connection.sendall(frame([message]))

    def receive(self, wait: bool) -> list[ToEngine]:
        messages: list[ToEngine] = []
        with contextlib.suppress(BlockingIOError):
            while data := self._connection.recv(1 << 16, 0 if wait and not messages else socket.MSG_DONTWAIT):
                messages += self._reader.feed(data)
            raise ConnectionResetError
        return messages


def serve(connection: socket.socket) -> None:
    peer = _Peer(connection)
    with connection, contextlib.suppress(ConnectionError):
        try:
            (start,) = peer.receive(wait=True)
            assert isinstance(start, Start)
            configure_logging(start.options.log_level)
            backend, ready = load(start.options, Path(start.folder))
            with contextlib.closing(backend):
                peer.send(ready)
                _loop(Core(backend, ready.capacity, lambda outputs: peer.send(Outputs(outputs))), peer)
        except ConnectionError:
            raise
        except InputError as error:
            peer.send(Failed(str(error), is_input_error=True))
        except Exception as error:
            log.exception("The engine failed.")
            peer.send(Failed(f"The engine failed: {error!r}", is_input_error=False))


def _loop(core: Core, peer: _Peer) -> None:
    while True:
        for message in peer.receive(wait=not core.busy):
            match message:
                case Submit():
                    core.submit(message)
                case Abort():
                    core.abort(message.id)
                case Inspect():
                    if message.flush_cache:
                        core.scheduler.cache.flush()
                    peer.send(core.state())
        core.turn()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
