"""The options of the commands that measure, train and calibrate."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from cyclopts import Parameter

from headrace.options import Positive

Sizes = Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1), Parameter(consume_multiple=True)]


@dataclass(frozen=True)
class Workload:
    """What to send, and where. A key is read from OPENAI_API_KEY."""

    url: Annotated[str, Parameter(alias="--base-url")] = "http://127.0.0.1:30000"
    """The server, with or without /v1."""
    _: dataclasses.KW_ONLY
    model: str | None = None
    """By default the first that the server lists."""
    route: Literal["chat", "completions"] = "chat"
    """Which of OpenAI's routes to call."""
    requests: Annotated[Positive, Parameter(alias="--num-prompts")] = 32
    """How many to send."""
    concurrency: Annotated[Positive, Parameter(alias="--max-concurrency")] = 8
    """The most that are open at once."""
    request_rate: Annotated[float, msgspec.Meta(gt=0)] | None = None
    """Mean arrivals a second, at random times. By default each is sent as soon as there is room."""
    data: str | None = None
    """A JSON Lines file of prompts; each line has `prompt`, `question`, `turns` or `messages`."""
    input_len: Positive = 128
    """Without --data, so many random words (about a token each) make a prompt."""
    output_len: Positive = 128
    """The most tokens in a reply."""
    ignore_eos: Annotated[bool, Parameter(negative="--no-ignore-eos")] = True
    """Make every reply run to full length. Turn it off for a server that refuses the field."""
    temperature: float = 0.0
    """0 is greedy."""
    seed: int | None = None
    """Repeats the prompts and arrivals. By default they are new, so that an earlier run's cache is no help."""
    json: bool = False
    """Print the figures as JSON."""


@dataclass(frozen=True, kw_only=True)
class OneBatch:
    """Every combination of the three lists is run."""

    batch_size: Sizes = (1,)
    """Requests in the batch."""
    input_len: Sizes = (1024,)
    """Prompt tokens of each."""
    output_len: Sizes = (16,)
    """New tokens of each."""
    run_name: str = "default"
    """A label for the result rows."""
    result_filename: str = "result.jsonl"
    """Rows are appended here; empty for nowhere."""
    correct: Annotated[bool, Parameter(alias="--correctness-test")] = False
    """Compare logits instead of timing: with transformers, or for dummy weights with one rank and other chunks."""
    cut_len: Positive = 4
    """With --correct, prompts are prefilled in two parts, the first this long."""
    tolerance: Annotated[float, msgspec.Meta(gt=0)] | None = None
    """With --correct, the largest error allowed, relative to the logits' spread. By default it follows the dtype."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """What a head learns from. More prompts make a better one."""

    output: str
    """A new folder for the head, or that of a run to resume."""
    data: str | None = None
    """A JSON Lines file of prompts, as for `headrace bench`. By default the model writes its own."""
    prompts: Annotated[int, msgspec.Meta(gt=1)] | None = None
    """How many to answer. By default all of --data, or 4,000."""
    answer_tokens: Annotated[int, msgspec.Meta(gt=1, le=1024)] = 256
    """The longest answer."""
    epochs: Positive = 3
    """How often each answer is learned from."""


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The --ds flags say which settings are judged. The file serves all."""

    data: str
    """A text file, in UTF-8."""
    output: str
    """The channel file to write."""
    blocks: Positive = 32
    """Of 512 tokens, from the start of the text."""
