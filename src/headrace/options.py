"""Every option, defined once: a field gives the flag, its aliases, its limits and its help."""

import dataclasses
import difflib
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from cyclopts import Parameter

from headrace.errors import InputError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Positive = Annotated[int, msgspec.Meta(gt=0)]
T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """What to load, and how to run it."""

    model_path: Annotated[str, Parameter(alias="--model")] = DEFAULT_MODEL
    """A hub id, or a folder that transformers saved."""
    _: dataclasses.KW_ONLY
    tokenizer_path: Annotated[str | None, Parameter(alias="--tokenizer")] = None
    """Take the tokenizer from another hub id or folder."""
    skip_tokenizer_init: bool = False
    """Load no tokenizer: token ids in, token ids out."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """`dummy` makes random weights and downloads none."""
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    """Of the weights and the KV cache. `auto` keeps the checkpoint's."""
    json_model_override_args: Annotated[str, Parameter(alias="--hf-overrides")] = "{}"
    """A JSON object whose keys replace those of config.json."""
    context_length: Annotated[Positive | None, Parameter(alias="--max-model-len")] = None
    """The most tokens in a prompt and its reply. By default the model's, or the longest that fits."""
    mem_fraction_static: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    """The share of the machine's memory for weights and KV cache. By default it follows what is free."""
    max_total_tokens: Positive | None = None
    """The size of the KV cache in tokens, rounded up to whole pages."""
    max_running_requests: Annotated[Positive | None, Parameter(alias="--max-num-seqs")] = None
    """The most requests that run at once. Others wait."""
    chunked_prefill_size: Positive | Literal[-1] | None = None
    """The most prompt tokens in one step; -1 for a whole context."""
    disable_radix_cache: bool = False
    """Compute every prompt from its start."""
    threads: Annotated[int, msgspec.Meta(gt=0, le=1024)] | None = None
    """CPU threads. By default one for each physical core that this process may use."""
    sampling_defaults: Literal["model", "openai"] = "model"
    """Where unset sampling fields come from: the checkpoint's generation_config.json, or OpenAI's defaults."""
    random_seed: int | None = None
    """Seeds the requests that bring no seed of their own, in order of arrival."""
    served_model_name: str | None = None
    """The model's name in replies. By default its path."""
    incremental_streaming_output: bool = False
    """Native streams carry only what is new in each frame, not everything so far."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to print."""


@dataclass(frozen=True, kw_only=True)
class Address:
    """Where the server listens."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 30000
    """The port to listen on; 0 takes a free one."""


def checked(kind: type[T], values: dict[str, Any]) -> T:
    """Build one of the classes above, holding each value to its type and limits."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in values.keys() - set(names):
        close = difflib.get_close_matches(name, names, n=1)
        raise InputError(f"There is no option {name}." + (f" Did you mean {close[0]}?" if close else ""))
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        reason, _, name = str(error).rstrip("`").partition(" - at `$.")
        raise InputError(f"--{name.replace('_', '-')} cannot be {values[name]!r}. {reason}.") from None
