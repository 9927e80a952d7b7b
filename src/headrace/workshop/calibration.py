"""`headrace calibrate`: rank each head's channels on a text, and measure what Double Sparsity then costs."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.channels import channel_file
from headrace.engine.core import Core
from headrace.engine.messages import LogprobRequest, Output, Submit
from headrace.errors import InputError
from headrace.frontend.sources import Sources, fetch_sources
from headrace.host import write_whole
from headrace.options import Options
from headrace.terminal import progress_bar
from headrace.text.tokenizer import Tokenizer
from headrace.workshop.lockstep import Lockstep, leading
from headrace.workshop.options import Calibration
from headrace.workshop.prompt_files import read_text

_BLOCK_TOKENS, _SCORED_TOKENS, _LONGEST_CHECK = 512, 256, 8192
_CHARACTERS_A_TOKEN = 8  # at most, in any text that is worth calibrating on


def calibrate(options: Options, plan: Calibration) -> None:
    if options.ds_channel_config_path or options.tp_size > 1:
        raise InputError(
            "Calibration runs on one device, and writes to --output. Leave out --tp-size and any channel file."
        )
    output, text = Path(plan.output), read_text(Path(plan.data))
    if output.is_dir() or (output.exists() and output.samefile(plan.data)):
        raise InputError(f"--output {output} must name a file other than --data.")
    usual = {name: getattr(Options, name) for name in vars(options) if name.startswith("ds_")}
    options = dataclasses.replace(options, speculative_algorithm="NONE", max_running_requests=1)
    sources = fetch_sources(dataclasses.replace(options, enable_double_sparsity=False, **usual))
    if not sources.tokenizer_folder or sources.model.embeds:
        raise InputError("Calibration needs a model that writes text, and its tokenizer.")
    if options.ds_heavy_channel_num > (channels := sources.model.config.head_size):
        raise InputError(
            f"--ds-heavy-channel-num {options.ds_heavy_channel_num} is more than a head's {channels} channels."
        )
    wanted = max(plan.blocks * _BLOCK_TOKENS, _LONGEST_CHECK) + _SCORED_TOKENS
    tokens = Tokenizer(sources.tokenizer_folder).encode(text[: wanted * _CHARACTERS_A_TOKEN])[:wanted]
    length = min(len(tokens), options.context_length or _LONGEST_CHECK, sources.model.max_positions) - 1
    if (scored := min(_SCORED_TOKENS, length - options.ds_heavy_token_num, length // 4)) < 1:
        raise InputError(
            f"{plan.data} and the context give {length} tokens, and judging --ds-heavy-token-num "
            f"{options.ds_heavy_token_num} needs more. Give a longer text."
        )
    try:
        write_whole(output, channel_file(_importances(sources, tokens[:-scored][: plan.blocks * _BLOCK_TOKENS])))
    except OSError as error:
        raise InputError(f"{output} cannot be written ({error.strerror}).") from None

    flags: dict[str, Any] = {"ds_channel_config_path": str(output), "ds_sparse_decode_threshold": 0}
    with leading(fetch_sources(dataclasses.replace(options, enable_double_sparsity=True, **flags))) as opened:
        ending = [tokens[0], *tokens[1 - min(length, opened.capacity.context_length - 1) :]]
        outputs = list[Output]()
        dense, sparse = perplexities(Core(opened.backend, opened.capacity, outputs.extend), outputs, ending, scored)
    print(
        f"Wrote {output}.\nWith {options.ds_heavy_channel_num} {options.ds_heavy_channel_type} channels and "
        f"{options.ds_heavy_token_num} of {len(ending)} tokens, the perplexity of {scored} further tokens goes from "
        f"{dense:.3f} to {sparse:.3f} ({sparse / dense - 1:+.1%})."
    )


def perplexities(core: Core, outputs: list[Output], tokens: list[int], scored: int) -> list[float]:
    """Of the last tokens, dense and sparse. Each is as if it were decoded, since only its position decides."""
    first, results = len(tokens) - scored, []
    for dense_tokens in (None, first - 1):
        core.submit(Submit(0, tokens, 0, logprobs=LogprobRequest(prompt_from=first), dense_tokens=dense_tokens))
        while core.busy:
            core.turn()
        results.append(math.exp(-np.mean([score.logprob for score in outputs.pop().prompt_scores])))
    return results


def _importances(sources: Sources, tokens: list[int]) -> dict[str, NDArray[np.float32]]:
    """The size of each channel of q and of k before they are rotated, and of their product after."""
    options = dataclasses.replace(
        sources.options, backend="torch", kernels="plain", max_total_tokens=2 * _BLOCK_TOKENS, context_length=None
    )
    seen: list[tuple[NDArray[np.float32], ...]] = []

    def watch(*heads: Any) -> None:
        q, k, rotated_q, rotated_k = (tensor.float() for tensor in heads)
        product = rotated_q * rotated_k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        seen.append(tuple(values.abs().sum(dim=0).cpu().numpy() for values in (q, k, product)))

    with leading(dataclasses.replace(sources, options=options)) as opened:
        backend: Any = opened.backend
        backend.ops.watch, size = watch, min(_BLOCK_TOKENS, opened.capacity.context_length - 1)
        with progress_bar("Calibrating", len(tokens)) as advance:
            for first in range(0, len(tokens), size):
                Lockstep(opened, [Submit(0, block := tokens[first : first + size], 1)]).advance()
                advance(len(block))
    layers = len(sources.model.attentions)
    kinds = zip(("q", "k", "qk"), map(np.array, zip(*seen, strict=True)), strict=True)
    return {kind: sums.reshape(-1, layers, *sums.shape[1:]).sum(axis=0) for kind, sums in kinds}
