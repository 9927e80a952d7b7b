"""The model's states along its own answers, from transformers. They are kept for later epochs while memory allows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.errors import InputError
from headrace.frontend.sources import Sources
from headrace.host import available_memory_bytes
from headrace.training.answers import Answer

_MEMORY_SHARE = 0.5


class Lesson(NamedTuple):
    """Chats, padded to one length: [chats, tokens, ...]."""

    tokens: Tensor
    is_answer: Tensor  # whether the token after this one is the model's
    features: Tensor  # the residual stream at three depths
    outputs: Tensor  # after the last norm


class Teacher:
    def __init__(self, sources: Sources, taps: Sequence[int], device: str, dtype: torch.dtype) -> None:
        transformers.logging.disable_progress_bar()
        try:
            config = AutoConfig.for_model(**sources.config)
            model = AutoModelForCausalLM.from_pretrained(sources.folder, config=config, dtype=dtype)
        except (ValueError, OSError, ImportError) as error:
            raise InputError(f"Training reads the model with transformers, which cannot load it: {error}") from None
        self._model, self._taps, self._device = model.to(device).eval().requires_grad_(False), taps, device
        self.embedding: Tensor = model.get_input_embeddings().weight
        self.head: Tensor = model.get_output_embeddings().weight
        self._kept: dict[int, Lesson] = {}
        self._room_bytes = available_memory_bytes() * _MEMORY_SHARE

    def lesson(self, key: int, answers: Sequence[Answer]) -> Lesson:
        if key in self._kept:
            return Lesson(*(tensor.to(self._device) for tensor in self._kept[key]))
        rows = [torch.tensor(answer.tokens) for answer in answers]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._device)
        is_answer = torch.zeros_like(tokens, dtype=torch.bool)
        for row, answer in zip(is_answer, answers, strict=True):
            row[answer.prompt_length - 1 : len(answer.tokens) - 1] = True
        states = self._model.base_model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        lesson = Lesson(tokens, is_answer, torch.cat([states[tap] for tap in self._taps], dim=-1), states[-1])
        self._room_bytes -= sum(tensor.nbytes for tensor in lesson)
        if self._room_bytes > 0:
            self._kept[key] = Lesson(*(tensor.cpu() for tensor in lesson))
        return lesson
