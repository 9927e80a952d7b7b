"""The training loop. It saves its state as it goes, and a second run goes on from there."""

import io
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor
from torch.nn import functional

from headrace.frontend.sources import Sources
from headrace.host import write_whole
from headrace.models.base import Model
from headrace.models.eagle import usual_taps
from headrace.terminal import progress_bar
from headrace.training.answers import Answer
from headrace.training.head import ROPE_THETA, Head
from headrace.training.teacher import Lesson, Teacher

log = logging.getLogger(__name__)

_STEPS, _STEP_WEIGHT = 3, 0.8  # of unrolling
_LESSON_TOKENS = 2048
_COVERAGE, _LARGEST_VOCABULARY = 0.99, 32000
# Muon's rate, for the matrices inside, is as for a width of 1,024. It learns more than Adam from few tokens.
_MATRIX_RATE, _OTHER_RATE, _WARM_SHARE, _CLIP = 2e-3, 1e-3, 0.03, 0.5
_SAVING_SECONDS = 60.0


def train(sources: Sources, answers: list[Answer], epochs: int, device: str, state_file: Path, output: Path) -> None:
    model, lessons = sources.model, list(_lessons(answers))
    taps = np.clip(usual_taps(len(model.attentions)), 0, len(model.attentions) - 1).tolist()
    has_bfloat16 = device != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    teacher = Teacher(sources, taps, device, torch.bfloat16 if has_bfloat16 else torch.float32)
    token_ids = _commonest(answers, model.config.vocab_size)
    rows = teacher.head[token_ids]
    torch.manual_seed(0)
    head = Head(model.config, teacher.lesson(0, lessons[0]).features, rows).to(device)
    optimisers, done = _optimisers(head, model.config.hidden_size), 0
    parts: list[Any] = [head, *optimisers]
    if state_file.exists():
        done, *states = torch.load(state_file, map_location=device, weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    order = np.concatenate([np.random.default_rng(epoch).permutation(len(lessons)) for epoch in range(epochs)])
    saved_at, agreements = time.monotonic(), []
    with progress_bar("Training", len(order)) as advance:
        advance(done)
        for turn in range(done, len(order)):
            lesson = teacher.lesson(order[turn], lessons[order[turn]])
            with torch.autocast(teacher.head.device.type, torch.bfloat16, has_bfloat16):
                loss, agreement = _loss(
                    head, lesson, teacher.embedding[lesson.tokens] * model.embedding_scale, rows, model
                )
            _descend(head, optimisers, loss, (turn + 0.5) / len(order))
            agreements.append(agreement)
            if time.monotonic() > saved_at + _SAVING_SECONDS or turn == len(order) - 1:
                torch.save([turn + 1, *(part.state_dict() for part in parts)], buffer := io.BytesIO())
                write_whole(state_file, buffer.getvalue())
                log.info(
                    "Step %d of %d: %.0f%% of first guesses are right.", turn + 1, len(order), 100 * np.mean(agreements)
                )
                saved_at, agreements = time.monotonic(), []
            advance(1)
    _publish(head, model, taps, token_ids, output)


def _lessons(answers: list[Answer]) -> Iterator[list[Answer]]:
    """Chats of like length, so that little is padding."""
    lesson: list[Answer] = []
    for answer in sorted(answers, key=lambda answer: -len(answer.tokens)):
        if lesson and (len(lesson) + 1) * len(lesson[0].tokens) > _LESSON_TOKENS:
            yield lesson
            lesson = []
        lesson.append(answer)
    yield lesson


def _commonest(answers: list[Answer], vocab_size: int) -> Tensor:
    written = np.concatenate([answer.tokens[answer.prompt_length :] for answer in answers]).astype(int)
    counts = np.bincount(written, minlength=vocab_size)
    order = (-counts).argsort(kind="stable")
    needed = int(counts[order].cumsum().searchsorted(_COVERAGE * len(written))) + 1
    return torch.from_numpy(np.sort(order[: min(needed + -needed % 128, _LARGEST_VOCABULARY)]))


def _optimisers(head: Head, width: int) -> list[torch.optim.Optimizer]:
    inside = [p for name, p in head.named_parameters() if p.dim() == 2 and not name.startswith("lm_head")]
    others = [p for p in head.parameters() if all(p is not matrix for matrix in inside)]
    scale = (1024 / width) ** 0.5
    return [
        torch.optim.Muon(inside, _MATRIX_RATE * scale, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, _OTHER_RATE * scale, (0.9, 0.95), weight_decay=0.0, fused=True),
    ]


def _loss(head: Head, lesson: Lesson, embedded: Tensor, rows: Tensor, model: Model) -> tuple[Tensor, float]:
    """Cross-entropy with the model's own distribution, and how often the first step names its likeliest token."""
    logits = functional.linear(lesson.outputs[lesson.is_answer], rows).float() * model.logit_scale
    wanted = (model.logit_cap * (logits / model.logit_cap).tanh() if model.logit_cap else logits).softmax(-1)
    chats, places = lesson.is_answer.nonzero(as_tuple=True)
    loss, agreement = wanted.new_zeros(()), 0.0
    for step, states in enumerate(head.unroll(lesson.features, embedded, _STEPS)):
        guessed = head.lm_head(states[chats, (places - 1 - step).clamp(min=0)]).float()
        loss = (
            loss
            + _STEP_WEIGHT**step * (functional.cross_entropy(guessed, wanted, reduction="none") * (places > step)).sum()
        )
        agreement = agreement if step else (guessed.argmax(-1) == wanted.argmax(-1)).float().mean().item()
    return loss / _LESSON_TOKENS, agreement


def _descend(head: Head, optimisers: list[torch.optim.Optimizer], loss: Tensor, progress: float) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(head.parameters(), _CLIP)
    for optimiser in optimisers:
        optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * min(
            progress / _WARM_SHARE, 1.5 * (1 - progress), 1
        )
        optimiser.step()
        optimiser.zero_grad()


def _publish(head: Head, model: Model, taps: list[int], token_ids: Tensor, output: Path) -> None:
    config = model.config
    is_kept = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, token_ids, True)
    tensors = {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in head.published().items()}
    tensors |= {"d2t": token_ids - torch.arange(len(token_ids)), "t2d": is_kept}
    described = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "hidden_act": "silu",
        "rope_theta": ROPE_THETA,
        "max_position_embeddings": model.max_positions,
        "draft_vocab_size": len(token_ids),
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]},
    }
    for name in ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "rms_norm_eps"):
        described[name] = getattr(config, name)
    write_whole(output / "model.safetensors", save(tensors, {"format": "pt"}))
    write_whole(output / "config.json", json.dumps(described, indent=2).encode())
