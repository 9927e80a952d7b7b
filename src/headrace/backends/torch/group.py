"""The ranks of one replica: how they meet, and how they pass small messages on the CPU beside the model's sums."""

import contextlib
import datetime
import ipaddress
import os
import socket
import threading
from typing import Any, TypeVar

import msgspec
import psutil
import torch
import torch.distributed as dist

from headrace.errors import EngineError, InputError
from headrace.placement import TORCHRUN, Placement

T = TypeVar("T")

# Another machine may still be downloading or loading. Once serving, the watchdog is much quicker.
_START_UP = datetime.timedelta(hours=1)
_FIRST_SUM_SECONDS = 120
_HEAD_BYTES = 4096  # a decoding step of a few requests fits, and then needs only one broadcast


class Group:
    def __init__(self, placement: Placement, device: torch.device) -> None:
        self.rank, self.ranks = placement.rank, placement.ranks
        meeting: dict[str, Any] = (
            {"init_method": TORCHRUN} if placement.rendezvous == TORCHRUN else {"store": _store(placement)}
        )
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            rank=self.rank,
            world_size=self.ranks,
            timeout=_START_UP,
            **meeting,
        )
        self._on_gpu = device.type == "cuda"
        self._check_sums(device)

    def broadcast(self, payload: bytes = b"") -> bytes:
        """Rank 0's bytes, on every rank."""
        head = bytearray((len(payload).to_bytes(8) + payload[: _HEAD_BYTES - 8]).ljust(_HEAD_BYTES))
        dist.broadcast(torch.frombuffer(head, dtype=torch.uint8), src=0)
        length = int.from_bytes(head[:8])
        rest = bytearray(payload[_HEAD_BYTES - 8 :].ljust(length - (_HEAD_BYTES - 8)))
        if rest:
            dist.broadcast(torch.frombuffer(rest, dtype=torch.uint8), src=0)
        return bytes(head[8 : 8 + length] + rest)

    def gather(self, number: int) -> list[int]:
        """Every rank's number, on every rank."""
        numbers = torch.zeros(self.ranks, dtype=torch.int64)
        numbers[self.rank] = number
        dist.all_reduce(numbers)
        return numbers.tolist()

    def agree(self, value: T, kind: type[T]) -> T:
        """Rank 0's value."""
        return msgspec.msgpack.decode(self.broadcast(msgspec.msgpack.encode(value)), type=kind)

    def leave(self) -> None:
        """Let this process join another group. NCCL is left to the process's end, as it may wait on departed ranks."""
        if not self._on_gpu:
            dist.destroy_process_group()

    def _check_sums(self, device: torch.device) -> None:
        """Where cards cannot really reach each other, NCCL spins for ever or adds up rubbish."""
        results: list[float] = []

        def add_up() -> None:
            with torch.cuda.device(device) if self._on_gpu else contextlib.nullcontext():
                dist.all_reduce(ones := torch.ones(1 << 16, device=device))
                results.append(ones.mean().item())

        self.gather(0)  # so that the time allowed starts when all are here
        (trial := threading.Thread(target=add_up, daemon=True)).start()
        trial.join(_FIRST_SUM_SECONDS)
        if results != [self.ranks]:
            raise EngineError(
                "The ranks met, but their devices could not add up a small tensor. Set NCCL_P2P_DISABLE=1 on one "
                "machine, or NCCL_SOCKET_IFNAME across several; NCCL_DEBUG=INFO shows more."
            )


def _store(placement: Placement) -> dist.Store:
    scheme, _, address = placement.rendezvous.partition("://")
    if scheme == "file":
        _use_interface_of("127.0.0.1")
        return dist.FileStore(address, placement.ranks)
    host, _, port = address.rpartition(":")
    try:
        family, _, _, _, target = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(target)  # sends nothing; it only picks the local address that leads there
            _use_interface_of(route.getsockname()[0])
        # Bound here, since the store by itself would listen on every interface.
        listener = socket.create_server(target, family=family).detach() if placement.rank == 0 else None
    except OSError as error:
        raise InputError(
            f"--dist-init-addr {address} cannot be used ({error}). Give a free port on the first machine."
        ) from None
    return dist.TCPStore(
        str(target[0]), int(port), placement.ranks, placement.rank == 0, _START_UP, master_listen_fd=listener
    )


def _use_interface_of(address: str) -> None:
    """Gloo would otherwise listen wherever the host's name resolves to, which is often the wrong place."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if ipaddress.ip_address(address).is_loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
