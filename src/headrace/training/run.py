"""The command's stages. Each leaves its work in the output folder, so that a run that was cut short goes on."""

import dataclasses
import hashlib
import importlib.util
import json
import logging
from pathlib import Path

from headrace.backends.choice import choose
from headrace.checkpoint.folder import declared_eos_ids
from headrace.errors import InputError
from headrace.frontend.sources import Sources, fetch_sources
from headrace.host import write_whole
from headrace.options import Options
from headrace.training.answers import gather
from headrace.training.judging import tokens_a_step
from headrace.workshop.lockstep import leading
from headrace.workshop.options import Training
from headrace.workshop.prompt_files import read_prompts

log = logging.getLogger(__name__)

_JUDGED_TOKENS = 128


def run(options: Options, training: Training) -> None:
    if not importlib.util.find_spec("torch"):
        raise InputError('Training needs PyTorch. Install it with `pip install "torch>=2.11"`.')
    sources, output = fetch_sources(options), Path(training.output)
    _check(sources)
    work = _claim(output, options, training)
    answers, unseen = gather(sources, training, work)
    log.info(
        "Learning from %d answers of %d tokens.", len(answers), sum(len(a.tokens) - a.prompt_length for a in answers)
    )

    from headrace.training.course import train

    backend, device = choose(options)
    train(sources, answers, training.epochs, device if backend == "torch" else "cpu", work / "state.pt", output)
    drafting = dataclasses.replace(options, speculative_draft_model_path=str(output), log_level="warning")
    with leading(fetch_sources(drafting)) as opened:
        stop_ids = sorted(declared_eos_ids(sources.config, sources.generation))
        cold, cached = tokens_a_step(opened, unseen, min(training.answer_tokens, _JUDGED_TOKENS), stop_ids)
    print(
        f"On {len(unseen)} prompts that it has not seen, with up to {options.speculative_num_draft_tokens} nodes, the "
        f"head alone yields {cold:.2f} tokens a step, and {cached:.2f} after a prefix-cache hit.\n"
        f"Serve with --speculative-draft-model-path {output}. {work} is needed only to resume."
    )


def _check(sources: Sources) -> None:
    options = sources.options
    if sources.folder.is_file() or "quantization_config" in sources.config or options.load_format == "dummy":
        raise InputError("Train on the unquantised checkpoint. The head will serve its quantised forms too.")
    if sources.model.embeds or not sources.tokenizer_folder:
        raise InputError("Training needs a model that writes text, and its tokenizer.")
    if options.speculative_draft_model_path or options.speculative_algorithm != "AUTO":
        raise InputError("Training makes an EAGLE-3 head from nothing, and has no use for a draft model or algorithm.")


def _claim(output: Path, options: Options, training: Training) -> Path:
    """The folder for work in progress. Nothing that another run or another program wrote is overwritten."""
    prompts = list(read_prompts(Path(training.data)).values()) if training.data else None
    recipe = vars(training) | {"model": options.model_path, "data": hashlib.sha256(repr(prompts).encode()).hexdigest()}
    del recipe["output"]
    file = output / "training" / "recipe.json"
    try:
        if not file.exists():
            if output.exists() and any(output.iterdir()):
                raise InputError(f"{output} is not empty. Name a new folder with --output.")
            write_whole(file, json.dumps(recipe).encode())
        earlier = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{output} cannot be used: {error}.") from None
    if changed := [f"--{name.replace('_', '-')}" for name in recipe if recipe[name] != earlier.get(name)]:
        raise InputError(f"{output} holds a run with another {changed[0]}. Resume it as it was, or name a new folder.")
    return file.parent
