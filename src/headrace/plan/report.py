"""A plan as text."""

import itertools

from headrace.plan.planner import Plan
from headrace.plan.settings import gigabytes

_BAR_WIDTH = 60


def describe(plan: Plan) -> str:
    verdict = "fit" if plan.fits else "do not fit"
    size = f"{plan.parameters / 1e9:.3g} billion" if plan.parameters >= 1e9 else f"{plan.parameters / 1e6:.3g} million"
    smallest = f"The smallest --tp-size that fits is {plan.min_tp_size}." if plan.min_tp_size else "No --tp-size helps."
    lines = [f"{size} parameters {verdict} on {plan.tp_size} x {plan.device}. {smallest}", *_memory(plan)]
    lines += [f"  --{name.replace('_', '-'):21}{getattr(plan, name):>11,}  {why}" for name, why in plan.reasons.items()]
    if plan.drafts_with_a_copy:
        lines.append("  The weights include a 4-bit copy to draft with. --speculative-algorithm NGRAM leaves it out.")
    if speeds := plan.speeds:
        lines.append(
            f"  Expected tokens a second, in requests of {speeds.length:,}: {speeds.one_stream:,.0f} for one stream, "
            f"{speeds.full_batch:,.0f} for a full batch, {speeds.prompts:,.0f} on prompts"
        )
    return "\n".join(lines)


def _memory(plan: Plan) -> list[str]:
    memory = plan.per_device
    parts = {
        ("#", "weights"): memory.weights_bytes,
        ("=", "KV cache"): memory.kv_cache_bytes,
        ("+", "activations"): memory.activations_bytes,
        ("x", "already taken"): memory.others_bytes,
    }
    free = memory.memory_bytes - sum(parts.values())
    parts[".", "free"] = max(free, 0)
    ends = [round(_BAR_WIDTH * end / sum(parts.values())) for end in itertools.accumulate(parts.values(), initial=0)]
    bar = "".join(mark * (end - start) for (mark, _), (start, end) in zip(parts, itertools.pairwise(ends), strict=True))
    over = f", and this is {gigabytes(-free)} more" if free < 0 else ""
    return [
        f"  [{bar}] each device has {gigabytes(memory.memory_bytes)}{over}",
        "  " + "   ".join(f"{mark} {name} {gigabytes(size)}" for (mark, name), size in parts.items()),
    ]
