"""On a GPU, all the work between two convolutions becomes a chain, which the first one runs on its result.

So a norm, an activation and a mask are computed once for each value, and the next convolution reads plain memory.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

from ..._kernels import Conv, ConvGeometry, Mask, Prologue
from ..._kernels.chain.descriptions import DTYPES, MOST_LINKS, prologue_of
from ..._kernels.chain.dispatch import serves
from ..._kernels.triton.conv import kept_plan
from ..._keys import Key
from ..._keys.chain import Geometry, Link, Normalise, Store
from ..graph import Node, Site, Value
from ..traits import Axes, aten, trait_of
from .links import Order, Part, fits, part_of

_USUAL_SAMPLES = 30


@dataclasses.dataclass(frozen=True)
class Chained:
    """The op of one chain, with the arguments (x, weight, *operands). Without a `geometry` there is no weight."""

    parts: tuple[object, ...]  # the ops that it stands for
    links: tuple[Link | Site, ...]
    orders: tuple[Order, ...]  # of the operands of these links, and then of the outputs
    geometry: Geometry | None = None
    before: tuple[Link | Site, ...] = ()  # a prologue, whose operands come first
    needed_rows: Site | None = None  # a layer mask, here or later, which discards the other rows

    @property
    def sites(self) -> list[Site]:
        return [link for link in (*self.before, *self.links) if isinstance(link, Site)]


def chain(nodes: Sequence[Node], outputs: Sequence[Value], sampled: set[Value], key: Key) -> list[Node]:
    """Adds the values that it makes to `sampled`, where they are."""
    devices = {value.type.device for node in nodes for value in node.outputs}
    if not (served := set(filter(serves, devices))):
        return list(nodes)
    return _Chainer(nodes, outputs, sampled, lambda value: fits(value) and value.type.device in served, key).nodes()


@dataclasses.dataclass
class _Draft:
    x: Value
    place: int  # among the nodes
    conv: Node | None = None
    parts: list[Part] = dataclasses.field(default_factory=list)  # the convolution first, if there is one
    before: "_Draft | None" = None


class _Chainer:
    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        sampled: set[Value],
        takes: Callable[[Value], bool],
        key: Key,
    ) -> None:
        self._outputs, self._sampled, self._takes, self._key = set(outputs), sampled, takes, key
        self._convs: list[Node] = []
        self._biases: dict[Node, Value] = {}
        self._nodes = _weights_first([part for node in nodes for part in self._without_bias(node)])
        self._places = {node: place for place, node in enumerate(self._nodes)}
        self._made = {value: place for node, place in self._places.items() for value in node.outputs}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for value in node.inputs:
                self._readers[value].append(node)
        self._maps = _maps(self._nodes)
        self._taken: set[Node] = set()

    def nodes(self) -> list[Node]:
        # Of two convolutions that are added, the later one takes the sum.
        convs = {conv: self._take(self._from_conv(conv)) for conv in reversed(self._convs)}
        drafts = list(convs.values())
        for node in self._nodes:
            if node not in self._taken and (draft := self._from_node(node)) is not None:
                self._take(draft)
                if (conv := self._conv_after(draft)) is None:
                    drafts.append(draft)
                else:
                    convs[conv].before = draft
        placed = {draft.place: draft for draft in drafts}
        result: list[Node] = []
        for place, node in enumerate(self._nodes):
            result += self._emit(placed[place]) if place in placed else [node] * (node not in self._taken)
        return result

    def _without_bias(self, node: Node) -> list[Node]:
        """A bias is the first link after its convolution."""
        if node.op is not aten.convolution.default or not all(map(self._takes, [*node.inputs, *node.outputs])):
            return [node]
        (x, weight, bias, *options), (y,) = node.args, node.outputs
        if not self._sampled.isdisjoint(node.inputs[1:]) or not 3 <= len(x.shape) == len(weight.shape) <= 5:
            return [node]
        product = y if bias is None else Value(y.type)
        self._sampled.update([product] * (y in self._sampled))
        self._convs.append(node.doing(node.op, x, weight, None, *options, outputs=[product]))
        if bias is None:
            return self._convs[-1:]
        column = node.doing(aten.view.default, bias, outputs=[bias.resized((*bias.shape, *[1] * (len(y.shape) - 2)))])
        add = node.doing(aten.add.Tensor, product, *column.outputs)
        self._biases[add], column.work, add.work = bias, 0, 0
        return [column, self._convs[-1], add]

    def _from_conv(self, conv: Node) -> _Draft:
        bare = _Draft(conv.args[0], self._places[conv], conv, [Part(conv, _upright(conv.outputs[0]))])
        draft = dataclasses.replace(bare, parts=list(bare.parts))
        fans_out = self._grow(draft)
        # Where the samples start, one kernel can do all that follows the shared product as it fans out.
        return bare if fans_out and self._is_plain(draft.parts[1:]) else draft

    def _from_node(self, node: Node) -> _Draft | None:
        """A chain that starts here, if its values are channels-last."""
        same = [x for x in node.inputs if node.outputs and x.numel == node.outputs[0].numel and len(x.shape) > 1]
        x = max(same, key=self._sampled.__contains__, default=None)
        if x is None or not self._takes(x) or (first := self._part(node, x, _upright(x))) is None:
            return None
        draft = _Draft(x, self._places[node], None, [first])
        self._grow(draft)
        values = [x, *[value for part in draft.parts for value in (part.value, *part.operands)]]
        computes = any(part.links for part in draft.parts)
        return draft if computes and (len(x.shape) == 2 or not self._maps.isdisjoint(values)) else None

    def _grow(self, draft: _Draft) -> bool:
        """Take in readers for as long as can be. Returns whether that ended where the samples start."""
        fans_out = False
        while not _rounds(draft.parts[-1].node):
            last = draft.parts[-1]
            readers = [node for node in self._readers[last.value] if node not in self._taken]
            parts = [part for node in readers if (part := self._part(node, last.value, last.order))]
            fans_out = last.value not in self._sampled and any(part.value in self._sampled for part in parts)
            if (part := next((part for part in parts if self._may_follow(draft, part)), None)) is None:
                break
            if not self._is_ready(draft, part):
                draft.place = self._places[part.node]
            if part.folds and last.node in self._biases and not self._is_stored(last.value):
                bias = self._biases[last.node]
                if bias.stored is not None:
                    draft.parts[-1] = Part(last.node, last.order)
                    part = self._part(part.node, last.value, last.order, bias) or part
            draft.parts.append(part)
        while draft.parts and draft.parts[-1].node.op is aten.permute.default:
            draft.parts.pop()
        return fans_out

    def _part(self, node: Node, x: Value, order: Order, bias: Value | None = None) -> Part | None:
        only_first = bool(node.outputs) and not any(self._readers[y] or y in self._outputs for y in node.outputs[1:])
        return part_of(node, x, order, self._sampled, bias) if only_first else None

    def _may_follow(self, draft: _Draft, part: Part) -> bool:
        stores = sum(self._is_stored(earlier.value) for earlier in draft.parts)
        links = [link for earlier in (*draft.parts, part) for link in earlier.links]
        if len(links) + stores >= MOST_LINKS or sum(isinstance(link, Normalise) for link in links) > 1:
            return False
        if (part.value in self._sampled) != (draft.parts[-1].value in self._sampled):
            # What the chain has so far would be computed for each sample.
            return draft.conv is None and self._is_plain(draft.parts)
        if draft.conv is not None and self._skips_channels(part):
            return False
        return not stores or self._is_ready(draft, part)  # a chain can wait for an operand, unless others wait for it

    def _is_ready(self, draft: _Draft, part: Part) -> bool:
        needed = [value for fold in part.folds for value in fold.inputs] or part.operands
        return all(self._made.get(value, -1) < draft.place for value in needed)

    def _is_stored(self, value: Value) -> bool:
        """Whether a chain that goes on from this value has to store it too."""
        return len(self._readers[value]) > 1 or value in self._outputs

    def _is_plain(self, parts: Sequence[Part]) -> bool:
        """Whether these parts cost next to nothing to repeat."""
        norms = any(isinstance(link, Normalise) for part in parts for link in part.links)
        return not norms and not any(self._is_stored(part.value) for part in parts)

    def _take(self, draft: _Draft) -> _Draft:
        self._taken.update(part.node for part in draft.parts)
        self._made.update({part.value: draft.place for part in draft.parts})
        return draft

    def _conv_after(self, draft: _Draft) -> Node | None:
        """The convolution that takes this chain for its prologue: a 1x1, the first, or one that skips channels."""
        last, (*head, mask) = draft.parts[-1], [link for part in draft.parts for link in part.links]
        alone = (
            not any(self._is_stored(part.value) for part in draft.parts[:-1])
            and draft.x.type[2:] == last.value.type[2:]
        )
        if (
            not alone
            or not isinstance(mask, Site)
            or prologue_of(head) is None
            or (found := self._masked(last)) is None
        ):
            return None
        node, conv = found
        first = draft.x not in self._sampled
        return node if first or conv.weight.shape[2:] == (1, 1) or self._skips_channels(last) else None

    def _masked(self, part: Part) -> tuple[Node, Conv] | None:
        """If this is a mask that only a convolution reads, which could apply it: that, and a usual call of it."""
        y, site = part.value, part.node.op
        if not isinstance(site, Site) or len(y.shape) != 4 or self._is_stored(y) or not self._readers[y]:
            return None
        (node,) = self._readers[y]
        if node not in self._convs or (geometry := _geometry(node)).transposed:
            return None
        mask = Mask.of(site.spec, site.p, y.shape, _USUAL_SAMPLES, shared=self._key.masks == "shared")
        pairs = ConvGeometry(*geometry[:3], geometry.groups)  # type: ignore[arg-type]
        conv = Conv(y.type, node.args[1].type, pairs, Prologue(mask=mask))
        return None if conv.unfusable(DTYPES) else (node, conv)

    def _skips_channels(self, part: Part) -> bool:
        found = self._masked(part) if self._key.masks == "shared" else None
        return found is not None and kept_plan.pays(found[1])

    def _emit(self, draft: _Draft) -> list[Node]:
        """The chain's node, after those that fold its norms."""
        links: list[Link | Site] = []
        stored = [part for part in draft.parts if part is draft.parts[-1] or self._is_stored(part.value)]
        for part in draft.parts:
            links += [*part.links, *[Store(part.value.type.dtype)] * (part in stored)]
        before = draft.before.parts if draft.before else []
        parts, conv = [*before, *draft.parts], draft.conv
        op = Chained(
            tuple(part.node.op for part in parts if part.node not in self._biases),
            tuple(links),
            (*[part.order for part in draft.parts for _ in part.operands], *[part.order for part in stored]),
            None if conv is None else _geometry(conv),
            tuple(link for part in before for link in part.links),
        )
        operands = [value for part in parts for value in part.operands]
        x, weight = (draft.before or draft).x, conv and conv.args[1]
        node = (conv or parts[-1].node).doing(op, x, weight, *operands, outputs=[part.value for part in stored])
        node.work = sum(part.node.work for part in parts)
        return [*[fold for part in parts for fold in part.folds], node]


def _upright(value: Value) -> Order:
    return tuple(range(len(value.shape)))


def _geometry(conv: Node) -> Geometry:
    return Geometry.of(len(conv.args[0].shape) - 2, *conv.args[3:])


def _rounds(node: Node) -> bool:
    """A chain rounds only as it stores, so it ends with a cast that loses bits."""
    return (
        node.op is aten._to_copy.default and node.outputs[0].type.dtype.itemsize <= node.inputs[0].type.dtype.itemsize
    )


def _weights_first(nodes: list[Node]) -> list[Node]:
    """Views and casts of weights move to the start, so that no chain has to wait for them."""
    early: dict[Node, None] = {}
    known: set[Value] = set()
    for node in nodes:
        cheap = trait_of(node.op).free or (node.op is aten._to_copy.default and len(node.outputs[0].shape) == 1)
        if cheap and node.inputs and all(value.stored is not None or value in known for value in node.inputs):
            early[node] = None
            known.update(node.outputs)
    return [*early, *[node for node in nodes if node not in early]]


def _maps(nodes: Sequence[Node]) -> set[Value]:
    """The values that are channels-last in a plan, or that a convolution would make so."""
    maps: set[Value] = set()
    for node in nodes:
        keeps_layout = isinstance(node.op, Site) or trait_of(node.op).axes in (Axes.ALL, Axes.FIRST, Axes.BUT_GIVEN)
        if node.op is aten.convolution.default:
            maps.update([node.args[0], *node.outputs])
        elif keeps_layout and not maps.isdisjoint(node.inputs):
            maps.update(y for y in node.outputs if len(y.shape) == max(len(x.shape) for x in node.inputs))
        elif node.op is aten.permute.default and len(node.args[1]) > 3 and node.outputs[0].type.strides[1] == 1:
            maps.update(node.outputs)
    return maps
