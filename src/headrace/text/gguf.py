"""The vocabulary and the chat template of a GGUF file, as a tokenizer of transformers'."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from headrace.checkpoint.gguf.header import read_header
from headrace.text.alphabet import WORDS_AND_DIGITS, every_merge

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "▁"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = WORDS_AND_DIGITS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How text is cut before merging, by `tokenizer.ggml.pre`.
_SPLITS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "smaug-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (WORDS_AND_DIGITS,)),
    **dict.fromkeys(("tekken", "pixtral"), (_TEKKEN,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    "gpt-2": (_GPT2,),
}


def read_gguf_tokenizer(path: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    keys = {key.removeprefix("tokenizer.").removeprefix("ggml."): v for key, v in read_header(path).keys.items()}
    if keys.get("model") not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer.ggml.model is {keys.get('model')}, and only gpt2 and llama are known")
    tokens = keys["tokens"]
    kinds = keys.get("token_type") or [_NORMAL] * len(tokens)
    vocabulary = {text: id_ for id_, text in reversed(list(enumerate(tokens)))}
    tokenizer, adds_bos = _byte_level(keys, vocabulary) if keys["model"] == "gpt2" else _pieces(keys, vocabulary, kinds)
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind != _USER_DEFINED)
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    ends = {name: tokens[keys[key]] for name in ("bos", "eos") if (key := f"{name}_token_id") in keys}
    before, after = (
        [ends[name]] if name in ends and keys.get(f"add_{name}_token", usual) else []
        for name, usual in (("bos", adds_bos), ("eos", False))
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=[(text, vocabulary[text]) for text in {*before, *after}]
    )
    named = {key.rpartition(".")[2]: text for key, text in keys.items() if key.startswith("chat_template.")}
    template = (
        named | {"default": keys["chat_template"]} if named and "chat_template" in keys else keys.get("chat_template")
    )
    settings = {f"{name}_token": text for name, text in ends.items()}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **settings)


def _byte_level(keys: dict[str, Any], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Also whether BOS is added where the file does not say."""
    if not (splits := _SPLITS.get(keys.get("pre", ""))):
        raise ValueError(f"its tokenizer.ggml.pre is {keys.get('pre')}, which is not one of {', '.join(_SPLITS)}")
    is_from_tiktoken = splits[0] in (_LLAMA3, _TEKKEN) and keys["pre"] != "smaug-bpe"
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=is_from_tiktoken))
    if splits[0] == WORDS_AND_DIGITS:
        tokenizer.normalizer = normalizers.NFC()  # as Qwen's own does
    stages = [pre_tokenizers.Split(Regex(split), "isolated") for split in splits]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*stages, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, is_from_tiktoken


def _pieces(keys: dict[str, Any], vocabulary: dict[str, int], kinds: list[int]) -> tuple[Tokenizer, bool]:
    """SentencePiece joins whichever neighbours make the piece of the highest score."""
    scores, has_prefix = keys.get("scores") or [0] * len(kinds), keys.get("add_space_prefix", True)
    normal = sorted((id_ for id_, kind in enumerate(kinds) if kind == _NORMAL), key=lambda id_: -scores[id_])
    merges = every_merge([keys["tokens"][id_] for id_ in normal], vocabulary)
    unknown = keys["tokens"][kinds.index(_UNKNOWN)] if _UNKNOWN in kinds else None
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first" if has_prefix else "never", split=False)
    stages = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(stages + [decoders.Strip(" ", left=1)] * has_prefix)
    return tokenizer, True
