"""Random attention and token masks, on the kernels against the reference in float64."""

import random

import torch
from calls import OpCall
from support import CPU, make_mask

import structdrop_fast as sd
from structdrop_fast._ir.cores import Attention, Heads, MatMul, TensorType
from structdrop_fast._ir.ops import FusedOp, Input
from structdrop_fast._ir.steps import Activate, Add, Drop, Operand, Store
from structdrop_fast._keys import MaskSpec

REAL = torch.float32


def random_spans(rng, examples, count):
    return torch.tensor([sorted(rng.randint(0, count) for _ in range(2)) for _ in range(examples)], dtype=REAL)


def inside(spans, count, samples):
    at = torch.arange(count)
    return ((at >= spans[:, :1]) & (at < spans[:, 1:])).repeat(samples, 1)


def attention_call(seed):
    """What lies outside a span is NaN, as memory that was never written may be."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    samples, examples, shared_heads = rng.choice([1, 3]), rng.choice([1, 2]), rng.choice([1, 1, 2])
    heads = shared_heads * rng.choice([1, 3, 17 if seed % 7 == 0 else 2])
    queries, keys = (rng.choice([1, 5, 31, 33, 70, 300 if heads < 4 else 9]) for _ in range(2))
    depth, width = rng.choice([1, 6, 16, 40]), rng.choice([3, 16, 70])

    def operand(tokens, number, size):
        sampled, spare = rng.random() < 0.8, rng.choice([0, 5])
        step = number * size + spare
        x = torch.randn(examples * (samples if sampled else 1), tokens, step)
        return Heads(tokens * step, spare, number, size, step, size, sampled), x

    (q, xq), (k, xk) = operand(queries, heads, depth), operand(keys, heads // shared_heads, depth)
    v, xv = operand(keys, heads // shared_heads, width)
    tensors, options = [xq, xk, xv], {name: rng.random() < 0.3 for name in ("causal", "fills", "key_span")}
    if rng.random() < 0.6:
        bias = torch.randn(rng.choice([1, examples]), rng.choice([1, heads]), rng.choice([1, queries]), keys)
        bias = (bias * (not options["fills"])).masked_fill(torch.rand(bias.shape) < 0.3, rng.choice([-torch.inf, -30]))
        steps = bias.expand(-1, heads, queries, keys).stride()
        options["bias"] = Heads(
            bias[0].numel(),
            0,
            heads,
            *[s * (n > 1) for s, n in zip(steps[1:3], bias.shape[1:3], strict=True)],
            keys,
            False,
            len(bias) == examples,
        )
        tensors.append(bias)
    if options["key_span"]:
        tensors.append(random_spans(rng, examples, keys))
        for x in (xk, xv):
            x[~inside(tensors[-1], keys, len(x) // examples)] = torch.nan
    kind, key = (
        rng.choice(["attention", "element", None]),
        sd.Key(seed, stratified=seed % 5 == 0, samples=3 if seed % 5 == 0 else None),
    )
    shape = (examples, keys, queries, heads) if kind == "attention" else (examples, heads, queries, keys)
    mask, state, *_ = make_mask(MaskSpec(kind or "element"), 0.3, key, shape, samples)
    core = Attention(q, k, v, keys, 0.4, safe=rng.random() < 0.7, mask=kind and mask, **options)
    op = FusedOp(
        (Input(q.token_step, REAL, q.sampled),),
        (queries,),
        examples,
        CPU,
        (),
        core,
        (Store(REAL),),
        samples,
        span=seed % 3 == 0,
    )
    return OpCall(op, tensors + [random_spans(rng, examples, queries)] * op.span, state)


def token_call(seed):
    """A linear layer between two transposed masks, or a mask and a sum on their own."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size = rng.choice([(1,), (33,), (150,), (5, 7)])
    channels, out = rng.choice([3, 16, 70]), rng.choice([2, 16, 37])
    specs = [
        MaskSpec("element"),
        MaskSpec("element"),
        MaskSpec("channel"),
        MaskSpec.block(0, 2, 0.0, seed % 2 == 0, "expected", False),
    ]
    (first, state, *_), (second, *_) = (
        make_mask(rng.choice(specs), 0.3, sd.Key(seed, site=site), (2, *size, n), 3)
        for site, n in enumerate((channels, out))
    )
    x, weight, summed = (
        torch.randn(6, *size, channels),
        torch.randn(out, channels).T,
        Add(Operand(REAL, True, True, True)),
    )
    span = [random_spans(rng, 2, size[0])] * (len(size) == 1 and seed % 2)
    if seed % 4 == 0:
        parts, tensors = ((), None, (Drop(first, True), summed, Store(REAL))), [x, torch.randn_like(x)]
    else:
        epilogue = (Add(Operand(REAL)), Drop(second, True), summed, Activate(rng.choice(["relu", "gelu"])), Store(REAL))
        parts = (Activate("silu"), Drop(first, True)), MatMul(TensorType.of(weight)), epilogue
        tensors = [x, weight, torch.randn(out), torch.randn(6, *size, out)]
    return OpCall(FusedOp((Input(channels, REAL),), size, 2, CPU, *parts, 3, span=bool(span)), tensors + span, state)


def check_call(call):
    assert "PyTorch" not in call.schedule().notes[0]
    (actual,), (expected,) = call.run(), call.expected()
    read = inside(call.tensors[-1], call.op.size[0], call.op.samples) if call.op.span else ...
    torch.testing.assert_close(actual[read].double(), expected[read], rtol=1e-5, atol=2e-5, equal_nan=True)
    return actual[read]
