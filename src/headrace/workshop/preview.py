"""`headrace plan`: the plan that `serve` would make, for this machine or for hardware that is not here."""

import dataclasses
from pathlib import Path

import msgspec

from headrace.backends.choice import choose_rig
from headrace.backends.opening import planner_for, survey
from headrace.errors import EngineError, InputError
from headrace.frontend.sources import fetch_sources
from headrace.options import Options
from headrace.placement import place
from headrace.plan.hardware import SHEETS, idle_device
from headrace.plan.planner import Planner
from headrace.plan.report import describe
from headrace.plan.runtimes import XLA
from headrace.worker import set_up


def preview(options: Options, as_json: bool) -> None:
    name = (options.device or "").lower()
    if name not in SHEETS and name.partition(":")[0] not in ("", "cpu", "cuda", "tpu", "mps", "xpu"):
        raise InputError(f"--device {options.device} is not known. Use cpu, cuda, tpu, or one of {', '.join(SHEETS)}.")
    options = dataclasses.replace(options, load_format="dummy", skip_tokenizer_init=True)
    sources = fetch_sources(options)
    if name in SHEETS:
        setup = set_up(options, sources.folder)
        planner = Planner(
            setup.model,
            setup.dtype.itemsize,
            idle_device(name, XLA if options.backend == "xla" else None),
            draft=setup.draft and setup.draft.model,
        )
    else:
        setup = set_up(options, sources.folder, place(options, Path())[0])
        rig = choose_rig(setup)
        planner = planner_for(setup, rig, survey(setup, rig, *rig.memory()))
    plan, _ = planner.plan(options)
    print(msgspec.json.format(msgspec.json.encode(plan)).decode() if as_json else describe(plan))
    if plan.problem:
        raise EngineError(plan.problem)
