"""A plan as text."""

from collections import Counter
from collections.abc import Sequence

from ..nn._sites import masking_of
from .graph import Guard, Node, Opaque, Site
from .passes.chain import Chained
from .passes.fuse import Fused
from .passes.layers import Native
from .plan import Plan
from .program import Step
from .traits import aten, name_of, trait_of


def summary(plan: Plan, count: int) -> list[str]:
    """The shares of one pass's multiply-adds and values written, and the reasons for all that is not ours."""
    work = Counter({"shared": sum(node.work for node in plan.shared), "fused": 0, "left to PyTorch": 0, "opaque": 0})
    reasons: Counter[str] = Counter()
    for node, _, note, fused, _ in plan.program(count).steps:
        kind = "opaque" if isinstance(node.op, Opaque) else "fused" if fused else "left to PyTorch"
        work[kind] += max(node.work, plan.is_plain)
        if kind == "left to PyTorch" and node.work:
            reasons[note.removeprefix("PyTorch's ") or f"no kernel for {name_of(node.op)}"] += node.work
    total = work.total() or 1
    lines = ["work: " + ", ".join(f"{amount / total:.0%} {kind}" for kind, amount in work.items())]
    lines += [f"  left to PyTorch, {n / total:.0%}: {why}" for why, n in reasons.most_common(5) if 200 * n > total]
    return lines + [f"  opaque: {part.call.name}, because {reason_of(part)}" for part in plan.opaque]


def lost_speed(plan: Plan, samples: int) -> str | None:
    """A sentence, if most of a call's work is in opaque parts."""
    parts = [node for node in plan.sampled if isinstance(node.op, Opaque)]
    total = sum(node.work for node in plan.shared) + samples * sum(node.work for node in plan.sampled)
    if samples == 1 or not (plan.is_plain or 2 * samples * sum(node.work for node in parts) > total):
        return None
    part = max(parts, key=lambda node: node.work).op
    why = f"{part.call.name} is opaque, because {reason_of(part)}"
    return f"most of the work runs once for each sample, with nothing shared or fused: {why}"


def steps(plan: Plan, count: int) -> list[str]:
    if plan.is_plain:
        return []
    shared, sampled = plan.shared_program.steps, plan.program(count).steps
    return [*_section("shared, computed once", shared), *_section("computed for each sample", sampled)]


def not_sampled(plan: Plan) -> list[str]:
    called, modules = {site for _, site in plan.trace.draws}, plan.info.names
    layers = [(module, masking) for module in modules if (masking := masking_of(module))]
    # Attention keeps its rate in a layer that it never calls.
    held = {child for at, m in enumerate(modules, len(layers)) if at in called for child in m.children()}
    names = [
        modules[m] for site, (m, masking) in enumerate(layers) if masking.p and site not in called and m not in held
    ]
    return [f"not sampled, since the model does not call them in eval mode: {', '.join(names)}"] * bool(names)


def reason_of(part: Opaque) -> str:
    call, _, reason = part.cause
    return reason if call.name == part.call.name or call.kind == "hook" else f"{reason} (in {call.name})"


def _section(title: str, steps: Sequence[Step]) -> list[str]:
    shown = [(_place(step.node), step) for step in steps if not trait_of(step.node.op).free]
    width = max((len(place) for place, _ in shown), default=0)
    rows = [
        f"  {place:{width}}  {_label(step.node.op)}" + f"  [{step.note}]" * bool(step.note) for place, step in shown
    ]
    return [f"{title}:", *(rows or ["  nothing"])]


def _place(node: Node) -> str:
    return "" if node.call.name == "the model" or name_of(node.op) == "fold_norms" else node.call.name


def _label(op: object, dims: int = 0) -> str:
    if isinstance(op, Native):
        return " + ".join(_label(part, op.dims) for part in op.parts)
    if isinstance(op, (Fused, Chained)):
        return " + ".join(_label(part, len(op.geometry.stride) if op.geometry else 0) for part in op.parts)
    if isinstance(op, Site):
        return f"{op.spec.kind} mask (p={op.p:g})"
    if isinstance(op, (Guard, Opaque)):
        return "guard" if isinstance(op, Guard) else f"opaque {op.call.kind}"
    return f"conv{dims}d" if dims and op is aten.convolution.default else name_of(op)
