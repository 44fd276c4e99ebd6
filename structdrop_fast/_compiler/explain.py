"""A plan as text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from .._ir.ops import FusedOp
from .._kernels import select
from .._kernels.target import FUSED, Schedule
from .._keys import Mask
from ..nn._sites import masking_of
from .graph import Guard, Node, Opaque, Site, name_of
from .plan import Plan
from .program import Instruction, Program
from .traits import aten, trait_of


def summary(plan: Plan, count: int, samples: int, seconds: Mapping[Node, float]) -> list[str]:
    """Where the time of a call goes, from the `seconds` of one chunk of `count` samples, and which masks are fused."""
    shared, sampled = plan.shared_program.program, plan.program(count).program
    spent = dict.fromkeys(["in our kernels", "in PyTorch", "opaque"], 0.0)
    reasons: dict[str, float] = defaultdict(float)
    for program, repeats in ((shared, 1), (sampled, samples / count)):
        for step in program.instructions:
            amount = seconds.get(step.node, 0.0) * repeats
            ours = isinstance(step.op, Mask) or (isinstance(step.op, Schedule) and step.op.algorithm == FUSED)
            kind = "in our kernels" if ours else "opaque" if isinstance(step.op, Opaque) else "in PyTorch"
            spent[kind] += amount
            if kind == "in PyTorch":
                reasons[step.op.notes[0] if isinstance(step.op, Schedule) else _why_left(step.node)] += amount
    total, work = sum(spent.values()) or 1, [sum(node.work for node in nodes) for nodes in (plan.shared, plan.sampled)]
    lines = ["time: " + ", ".join(f"{amount / total:.0%} {kind}" for kind, amount in spent.items())]
    lines += [
        f"  in PyTorch, {n / total:.0%}: {why}"
        for why, n in sorted(reasons.items(), key=lambda r: -r[1])[:5]
        if 50 * n > total
    ]
    lines += [f"  opaque: {part.call.name}, because {reason_of(part)}" for part in plan.opaque]
    return [*lines, f"work of one pass: {work[0] / (sum(work) or 1):.0%} shared", *_masks(plan.sampled)]


def _why_left(node: Node) -> str:
    if trait_of(node.op).free:
        return "views, and the copies that they need"
    return f"{name_of(node.op)}: {node.note}" if node.note else f"no kernel for {name_of(node.op)}"


def _masks(nodes: Sequence[Node]) -> list[str]:
    """A mask is fused if it takes no pass over memory of its own."""
    alone = [node for node in nodes if all(isinstance(part, Site) for part in node.parts or [node.op])]
    names = list(dict.fromkeys(node.call.name for node in alone))
    total = len({part for node in nodes for part in node.parts or [node.op] if isinstance(part, Site)})
    others = f"; not {', '.join(names[:3])}{f' and {len(names) - 3} more' if names[3:] else ''}" if names else ""
    return [f"masks: {total - len(alone)} of {total} fused{others}"] if total else []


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
    shared, sampled = plan.shared_program.program, plan.program(count).program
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


def _section(title: str, program: Program) -> list[str]:
    shown = [row for step in program.instructions for row in _rows(step)]
    width = max((len(place) for place, _, _ in shown), default=0)
    rows = [f"  {place:{width}}  {label}" + f"  [{note}]" * bool(note) for place, label, note in shown]
    return [f"{title}:", *(rows or ["  nothing"])]


def _rows(step: Instruction) -> Iterator[tuple[str, str, str]]:
    """For each of its nodes but views: the module, the ops and how they run."""
    notes: Sequence[str] = [step.op.cause.reason if isinstance(step.op, Opaque) else step.node.note]
    if isinstance(step.op, Mask):
        notes = [f"{select.target_of(step.node.outputs[0].type.device).name} mask kernel"]
    for node, note in zip(step.members, step.op.notes if isinstance(step.op, Schedule) else notes, strict=True):
        if not trait_of(node.op).free:
            dims = len(node.op.size) if isinstance(node.op, FusedOp) else 0
            place = "" if node.call.name == "the model" or name_of(node.op) == "fold_norms" else node.call.name
            yield place, " + ".join(_label(part, dims) for part in node.parts or [node.op]), note


def _label(op: object, dims: int) -> str:
    if isinstance(op, Site):
        return f"{op.spec.kind} mask (p={op.p:g})"
    if isinstance(op, (Guard, Opaque)):
        return "guard" if isinstance(op, Guard) else f"opaque {op.call.kind}"
    return f"conv{dims}d" if dims and op is aten.convolution.default else name_of(op)
