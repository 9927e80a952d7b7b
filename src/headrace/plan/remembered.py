"""Measurements that are kept between starts. One that is missing or damaged is simply taken again."""

import contextlib
import hashlib
import logging
import zlib
from pathlib import Path
from typing import TypeVar

import msgspec

import headrace
from headrace.host import cache_folder, write_whole

log = logging.getLogger(__name__)

T = TypeVar("T")


def recall(key: object, kind: type[T]) -> T | None:
    with contextlib.suppress(OSError, ValueError):
        if (data := _path(key).read_bytes())[:4] == zlib.crc32(data[4:]).to_bytes(4):
            return msgspec.msgpack.decode(data[4:], type=kind)
    return None


def remember(key: object, value: T) -> T:
    try:
        data = msgspec.msgpack.encode(value)
        write_whole(_path(key), zlib.crc32(data).to_bytes(4) + data)
    except OSError as error:
        log.warning("Measurements cannot be kept (%s). Set HEADRACE_CACHE to a folder that can be written.", error)
    return value


def _path(key: object) -> Path:
    digest = hashlib.sha256(repr((headrace.__version__, key)).encode()).hexdigest()
    return cache_folder() / "measurements" / f"{digest[:32]}.bin"
