"""Dividing a device's memory. An explicit option is obeyed, or refused with a value that works."""

import logging
import math
from dataclasses import dataclass

from headrace.engine.scheduler import Capacity
from headrace.errors import InputError
from headrace.options import Options

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Footprint:
    """What a back end needs for one model, and what its device has."""

    total_bytes: int
    free_bytes: int
    kv_share: float  # of what is left over, the part to take by default; other programs may need the rest
    weights_bytes: int
    fixed_bytes: int  # whatever the settings
    step_token_bytes: int  # activations, for each token of the largest step
    page_bytes: int
    page_size: int
    running_requests: int  # past which a step gains no more speed
    prefill_tokens: int  # the fewest in a step that reach the device's full speed
    gentle_prefill_tokens: int  # the fewest that come near it


def plan_capacity(options: Options, max_positions: int, device: Footprint) -> Capacity:
    context = options.context_length or max_positions
    if context > max_positions:
        raise InputError(
            f"--context-length {context} is more than the model's {max_positions} positions. Use that or less, or "
            "raise max_position_embeddings with --json-model-override-args."
        )
    running = options.max_running_requests or device.running_requests
    prefill = context if options.chunked_prefill_size == -1 else options.chunked_prefill_size or device.prefill_tokens
    spare_bytes = device.free_bytes - device.weights_bytes - device.fixed_bytes
    if spare_bytes < device.page_bytes:
        raise InputError(
            f"The model needs {_gb(device.free_bytes - spare_bytes + device.page_bytes)} and only "
            f"{_gb(device.free_bytes)} is free. Free some memory, or choose a smaller model."
        )
    if (prefill + running) * device.step_token_bytes > spare_bytes - device.page_bytes:
        raise InputError(
            f"A step of {prefill + running} tokens does not fit in memory. Keep --chunked-prefill-size plus "
            f"--max-running-requests under {spare_bytes // 2 // device.step_token_bytes}."
        )
    spare_bytes -= (prefill + running) * device.step_token_bytes
    pages = _pool_pages(options, device, spare_bytes, useful=running * math.ceil(context / device.page_size))

    pool_tokens = pages * device.page_size
    if context > pool_tokens:
        if options.context_length:
            raise InputError(
                f"--context-length {context} does not fit in the KV cache. Use {pool_tokens} or less, or give the "
                "cache more room with --max-total-tokens or --mem-fraction-static."
            )
        log.warning("Serving a context of %d tokens, the longest that fits. The model's is %d.", pool_tokens, context)
        context = pool_tokens
    gentle = None if options.chunked_prefill_size else device.gentle_prefill_tokens
    share = not options.disable_radix_cache
    return Capacity(context, device.page_size, pages, min(running, pages), prefill, share, gentle)


def _pool_pages(options: Options, device: Footprint, spare_bytes: int, useful: int) -> int:
    most = spare_bytes // device.page_bytes
    chosen = []
    if options.mem_fraction_static:
        pages = (int(options.mem_fraction_static * device.total_bytes) - device.weights_bytes) // device.page_bytes
        if not 1 <= pages <= most:
            low, high = ((device.weights_bytes + n * device.page_bytes) / device.total_bytes for n in (1, most))
            raise InputError(
                f"--mem-fraction-static {options.mem_fraction_static} "
                f"{'leaves no room for KV' if pages < 1 else 'is more than is free'}. "
                f"Use {math.ceil(low * 1000) / 1000} to {math.floor(high * 1000) / 1000}, or leave it out."
            )
        chosen.append(pages)
    if options.max_total_tokens:
        chosen.append(math.ceil(options.max_total_tokens / device.page_size))
        if min(chosen) > most:
            raise InputError(
                f"--max-total-tokens {options.max_total_tokens} does not fit in the memory that is free. "
                f"Use {most * device.page_size} or less."
            )
    asked_context = math.ceil((options.context_length or 1) / device.page_size)
    # Beyond what running requests can hold, room still serves the prefix cache, though only so far.
    return min(chosen) if chosen else min(max(int(most * device.kv_share), asked_context), most, 16 * useful)


def describe(capacity: Capacity, device: Footprint) -> str:
    return (
        f"Weights {_gb(device.weights_bytes)}; KV cache up to {_gb(capacity.pages * device.page_bytes)} "
        f"({capacity.pages * capacity.page_size} tokens); context {capacity.context_length}; "
        f"{capacity.max_running_requests} requests at once; {capacity.prefill_tokens} prompt tokens a step."
    )


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
