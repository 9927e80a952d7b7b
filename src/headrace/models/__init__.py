"""The model families, by the architecture that config.json names."""

from typing import Any

import msgspec

from headrace.errors import InputError
from headrace.models.base import Model
from headrace.models.gemma3 import Gemma3, Gemma3Multimodal
from headrace.models.grok import Grok
from headrace.models.llama import Llama
from headrace.models.mistral import Mistral, Mixtral
from headrace.models.qwen import Qwen2, Qwen3, Qwen3Moe

FAMILIES: dict[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": Gemma3Multimodal,
    "Grok1ForCausalLM": Grok,
}
# As embedding models are saved.
HEADLESS = {name.replace("ForCausalLM", "Model"): family for name, family in FAMILIES.items()} | {
    "Gemma3TextModel": Gemma3,
    "Gemma3Model": Gemma3Multimodal,
}


class _Identity(msgspec.Struct):
    architectures: list[str] | None = None


def build_model(config: dict[str, Any], embeds: bool = False) -> Model:
    """One that was saved without a head always embeds."""
    try:
        names = msgspec.convert(config, _Identity).architectures or ["(none named in config.json)"]
        name = next((name for name in names if name in FAMILIES or name in HEADLESS), None)
        if name is None:
            raise InputError(f"Architecture {', '.join(names)} is not supported. Use one of: {', '.join(FAMILIES)}.")
        model = (HEADLESS | FAMILIES)[name](config)
    except msgspec.ValidationError as error:
        raise InputError(f"The model's config cannot be used: {error}.") from None
    model.embeds = embeds or name not in FAMILIES
    return model
