"""Files of text, and of prompts in JSON Lines."""

from pathlib import Path
from typing import Any

import msgspec

from headrace.errors import InputError

Messages = list[dict[str, Any]]


class _Row(msgspec.Struct):
    prompt: str | None = None
    question: str | None = None
    turns: list[str] = []
    messages: Messages = []


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}.") from None


def read_prompts(path: Path) -> dict[int, str | Messages]:
    """By line number."""
    prompts: dict[int, str | Messages] = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = msgspec.json.decode(line, type=_Row)
        except msgspec.DecodeError as error:
            raise InputError(f"Line {number} of {path} is not a JSON object with a prompt: {error}.") from None
        if not (prompt := row.prompt or row.question or next(iter(row.turns), None) or row.messages):
            raise InputError(f"Line {number} of {path} has no prompt, question, turns or messages.")
        prompts[number] = prompt
    if not prompts:
        raise InputError(f"{path} has no prompts.")
    return prompts


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
