"""From options to a warm back end, in the same way on all of them: plan, load, check the memory, and measure."""

import dataclasses
import logging
import time
import zlib
from collections.abc import Callable
from typing import Any

import msgspec

from headrace.backends.group import Alone, Group
from headrace.backends.mirror import Mirror
from headrace.backends.pair import Pair
from headrace.backends.setup import Opened, Rig, Setup
from headrace.checkpoint.draft import four_bit_copy
from headrace.engine.scheduler import Capacity
from headrace.errors import EngineError, InputError
from headrace.options import Options
from headrace.plan.hardware import Device, Rates, listed_rates, measure_rates
from headrace.plan.planner import Plan, Planner
from headrace.plan.remembered import recall, remember
from headrace.plan.report import describe
from headrace.plan.settings import gentle_part, gigabytes
from headrace.plan.trials import StepCosts, Trials

log = logging.getLogger(__name__)

_MOST_BUILDS = 3
_STEP_FACTORS = 1, 1 / 2, 2, 1 / 4, 4, 3 / 4, 3 / 2, 1 / 8, 3 / 8, 3  # of the planned step, in the order of trying


class _Decision(msgspec.Struct):
    plan: Plan
    capacity: Capacity | None
    tries: list[int] = []  # sizes of step to time; the capacity has room for the largest


def survey(setup: Setup, rig: Rig, memory_bytes: int, free_bytes: int) -> Device:
    key, itemsize = ("rates", rig.facts, str(setup.dtype)), setup.dtype.itemsize
    if not (rates := listed_rates(rig.facts.device_name, itemsize) or recall(key, Rates)):
        setup.await_quiet()
        rates = remember(key, measure_rates(itemsize, free_bytes, rig.product))
    return Device(rig.facts.device_name, rig.runtime, rates, memory_bytes, free_bytes)


def measurement_key(setup: Setup, rig: Rig) -> tuple[object, ...]:
    """All that the speed of a step depends on."""
    return repr(setup.model.config), setup.numerics, rig.facts, setup.options.tp_size, setup.options.ep_size


def _tuning_key(setup: Setup, rig: Rig) -> tuple[object, ...]:
    return measurement_key(dataclasses.replace(setup, draft=None), rig)


def planner_for(setup: Setup, rig: Rig, device: Device) -> Planner:
    tuned = recall(("prefill", _tuning_key(setup, rig)), int) if setup.options.tuning_tries == 1 else None
    return Planner(
        setup.model,
        setup.dtype.itemsize,
        device,
        tuned if tuned and tuned > 0 else None,
        setup.draft and setup.draft.model,
    )


def open_backend(setup: Setup, rig: Rig) -> Opened:
    options, lap = setup.options, _stopwatch()
    group = _join(setup, rig)
    memory_bytes, free_bytes = (min(group.gather([size])) for size in rig.memory())
    planner = planner_for(setup, rig, survey(setup, rig, memory_bytes, free_bytes)) if group.rank == 0 else None
    codings = sorted({str(weight.coding) for weight in setup.model.table.distinct() if weight.coding})
    say, held_as = log.info if planner else log.debug, " and ".join([*codings, str(setup.dtype)])
    say(
        "Loading %s in %s (%s back end, %s kernels).", options.model_path, held_as, rig.facts.backend, rig.facts.kernels
    )
    decision, capacity = _agree(group, planner, options)
    say("%s", describe(decision.plan))
    if planner and not options.context_length and capacity.context_length < setup.model.max_positions:
        log.warning(
            "Serving a context of %d tokens, %s.", capacity.context_length, decision.plan.reasons["context_length"]
        )
    if decision.plan.drafts_with_a_copy:
        setup = dataclasses.replace(setup, draft=four_bit_copy(setup.model))
        planner = planner and planner_for(setup, rig, planner.device)
    phases = {"planning": lap()}

    rigs = [rig, rig.for_draft(setup.of_the_draft())] if setup.draft else [rig]
    weights_bytes = group.gather(_load(setup, rigs))
    _check_weights(weights_bytes, decision.plan)
    phases["weights"] = lap()
    for builds_left in reversed(range(_MOST_BUILDS)):
        built, peak_bytes = _build(setup, rigs, capacity)
        if (peak_bytes := max(group.gather([peak_bytes]))) <= free_bytes:
            break
        built.close()
        if not builds_left:
            raise EngineError("Warm-up needs more memory than is free. Lower --max-total-tokens.")
        say("Warm-up needed %s more than is free, so the plan is made again.", gigabytes(peak_bytes - free_bytes))
        planner = planner and _with_less(planner, 2 * (peak_bytes - free_bytes))
        decision, capacity = _agree(group, planner, options)
    phases["warm-up"] = lap()
    held = max(weights_bytes), decision.plan.per_device.kv_cache_bytes
    sizes = map(gigabytes, (*held, max(peak_bytes - sum(held), 0), memory_bytes))
    say("Each device holds %s of weights, %s of KV cache and at most %s more, of its %s.", *sizes)

    mirror = Mirror(built, group, options.watchdog_timeout, setup.give_up) if group.ranks > 1 else None
    facts = rig.facts._asdict() | {"dtype": str(setup.dtype), "weights_bytes_per_device": weights_bytes}
    facts |= {"kv_cache_bytes": decision.plan.per_device.kv_cache_bytes, "quantised_as": codings}
    opened = Opened(setup, mirror or built, capacity, facts, mirror)
    if planner:  # the other ranks are following by now
        opened = _measured(opened, rig, decision)
        phases["measuring"] = lap()
    say("Start-up: %s.", ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in phases.items()))
    return opened


def _join(setup: Setup, rig: Rig) -> Group:
    group, options = rig.join() if setup.placement.processes > 1 else Alone(), setup.options
    alike = (
        setup.model.config,
        setup.numerics,
        setup.model.heavy_channels is not None and (setup.model.heavy_channels.tolist(), options.ds_heavy_token_num),
        options.load_format,
        options.ep_size,
        rig.facts.kernels,
        rig.facts.cuda_graphs,
    )
    if len(set(group.gather([zlib.crc32(repr(alike).encode())]))) > 1:
        group.leave()
        raise InputError("The machines were started with different models or flags. Only --node-rank may differ.")
    return group


def _load(setup: Setup, rigs: list[Rig]) -> list[int]:
    sizes = [sum(own) for own in zip(*(rig.load() for rig in rigs), strict=True)]
    if setup.draft:
        for model, own, other in zip((setup.model, setup.draft.model), rigs, rigs[::-1], strict=True):
            own.weights.outer.update({name: other.weights.outer[name] for name in model.borrowed})
    return sizes


def _build(setup: Setup, rigs: list[Rig], capacity: Capacity) -> tuple[Any, int]:
    """A warm back end, and its peak of memory."""
    main = rigs[0].build(capacity)
    if not setup.draft:
        return main, rigs[0].peak_bytes([main])
    second = rigs[1].build(dataclasses.replace(capacity, adapter_slots=0), beside=main)
    return Pair(main, second, setup.draft.model, capacity.page_size), rigs[0].peak_bytes([main, second])


def _measured(opened: Opened, rig: Rig, decision: _Decision) -> Opened:
    setup, plan, key = opened.setup, decision.plan, measurement_key(opened.setup, rig)
    trials = Trials(opened.backend, opened.capacity, setup.model.config.vocab_size)
    context = max(int(plan.per_device.weights_bytes * plan.max_total_tokens / plan.per_device.kv_cache_bytes) // 4, 256)

    def costs_of(name: str, trials: Trials) -> StepCosts:
        if not (costs := recall((name, key), StepCosts)):
            setup.await_quiet()
        return costs or remember((name, key), trials.costs(context))

    if decision.tries:
        setup.await_quiet()
        opened = dataclasses.replace(opened, capacity=_tune(trials, decision, _tuning_key(setup, rig)))
    costs, draft_costs = costs_of("costs", trials), None
    if setup.draft:
        draft_costs = costs_of("draft", dataclasses.replace(trials, on_draft=True))
    opened.facts.update(msgspec.to_builtins({"plan": plan, "step_costs": costs, "draft_step_costs": draft_costs}))
    return dataclasses.replace(opened, costs=costs, draft_costs=draft_costs)


def _agree(group: Group, planner: Planner | None, options: Options) -> tuple[_Decision, Capacity]:
    decision = group.agree(planner and _decide(planner, options), _Decision)
    if not decision.capacity:
        group.leave()
        raise InputError(str(decision.plan.problem))
    return decision, decision.capacity


def _decide(planner: Planner, options: Options) -> _Decision:
    plan, capacity = planner.plan(options)
    if not capacity or options.tuning_tries == 1:
        return _Decision(plan, capacity)
    if options.chunked_prefill_size:
        log.warning("There is nothing to tune, since --chunked-prefill-size is given.")
        return _Decision(plan, capacity)
    sizes = [max(int(capacity.prefill_tokens * factor), 1) for factor in _STEP_FACTORS[: options.tuning_tries]]
    plan, capacity = dataclasses.replace(planner, tuned_prefill=max(sizes)).plan(options)
    return _Decision(plan, capacity, sorted({min(size, plan.chunked_prefill_size) for size in sizes}))


def _tune(trials: Trials, decision: _Decision, key: object) -> Capacity:
    def note(size: int, rate: float) -> None:
        log.info("Tuning: steps of %d prompt tokens read %.0f a second.", size, rate)

    plan, capacity = decision.plan, trials.capacity
    assert plan.speeds
    plan.chunked_prefill_size = size = trials.fastest_prefill(decision.tries, plan.speeds.length, note)
    log.info("Tuning: keeping %d, for later starts too.", remember(("prefill", key), size))
    gentle = capacity.gentle_prefill_tokens and gentle_part(size)
    return dataclasses.replace(capacity, prefill_tokens=size, gentle_prefill_tokens=gentle)


def _with_less(planner: Planner, size_bytes: int) -> Planner:
    runtime = planner.device.runtime
    runtime = dataclasses.replace(runtime, reserve_bytes=runtime.reserve_bytes + size_bytes)
    return dataclasses.replace(planner, device=dataclasses.replace(planner.device, runtime=runtime))


def _check_weights(measured: list[int], plan: Plan) -> None:
    planned = plan.per_device.weights_bytes
    for device, size in enumerate(measured):
        if abs(size - planned) > planned / 100 + (64 << 10):
            raise EngineError(
                f"Device {device} holds {gigabytes(size)} of weights, but its share is {gigabytes(planned)}. "
                "They were not split as planned, which is a fault in Headrace."
            )


def _stopwatch() -> Callable[[], float]:
    last = time.monotonic()

    def lap() -> float:
        nonlocal last
        before, last = last, time.monotonic()
        return last - before

    return lap
