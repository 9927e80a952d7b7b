"""Grok-2's tokenizer file, which lists tiktoken's ranks, as a tokenizer of transformers'."""

from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from headrace.text.alphabet import CHARACTER_OF_BYTE, WORDS_AND_DIGITS, every_merge

END_OF_TURN = "<|separator|>"
_END_OF_TEXT = "<|eos|>"
_WORD_SPLITS = {"V1": WORDS_AND_DIGITS}
# The checkpoint has no template. This is the format that SGLang serves it with.
_TEMPLATE = r"""
{%- set speakers = {"system": "System", "user": "Human", "assistant": "Assistant"} -%}
{%- for message in messages -%}
    {%- if message.role not in speakers -%}
        {{- raise_exception("Grok-2 has no role " + message.role) -}}
    {%- endif -%}
    {%- set text = message.content if message.role == "assistant" else message.content | trim -%}
    {{- speakers[message.role] + ": " + text + "<|separator|>\n\n" -}}
{%- endfor -%}
{{- "Assistant:" if add_generation_prompt -}}
"""


class _Token(msgspec.Struct):
    bytes: list[int]
    token: int


class _File(msgspec.Struct):
    regular_tokens: list[_Token]
    special_tokens: list[_Token]
    word_split: str = "V1"
    pat_str: str | None = None


def read_grok_tokenizer(path: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    file = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_File)
    if not (pattern := file.pat_str or _WORD_SPLITS.get(file.word_split)):
        raise ValueError(f"its word_split is {file.word_split}, and only {', '.join(_WORD_SPLITS)} is known")
    ranks = {"".join(map(CHARACTER_OF_BYTE.__getitem__, entry.bytes)): entry.token for entry in file.regular_tokens}
    specials = {bytes(entry.bytes).decode(): entry.token for entry in file.special_tokens}
    merges = every_merge(sorted(ranks, key=ranks.__getitem__), ranks)
    tokenizer = Tokenizer(models.BPE(ranks | specials, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(specials))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END_OF_TEXT, chat_template=_TEMPLATE)
