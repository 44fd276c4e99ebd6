"""The kernel that adds a chunk of samples to the running sums. A position is one cell of one row."""

import triton
import triton.language as tl


@triton.jit
def load_logits(pointers: tl.tensor, valid: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask=valid, other=0.0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def increase(pointers: tl.tensor, amount: tl.tensor, valid: tl.tensor) -> None:
    tl.store(pointers, tl.load(pointers, mask=valid, other=0) + amount, mask=valid)


@triton.jit
def store_normalisers(
    normalisers: tl.tensor, start: tl.tensor, samples: tl.int32, sample_stride: tl.tensor, layout: tl.tuple,
    CLASSES: tl.constexpr,
) -> None:  # fmt: skip
    """For each sample of one position, its largest logit and the sum of exp(logit - largest)."""
    sample = tl.zeros((), tl.int64)
    while sample < samples:
        top = tl.full((), -float("inf"), normalisers.dtype.element_ty)
        total = tl.zeros((), normalisers.dtype.element_ty)
        first = tl.zeros((), tl.int64)
        while first < layout.classes:
            index = first + tl.arange(0, CLASSES)[:, None]
            source = start + sample * sample_stride + index * layout.class_stride
            x = tl.where(index < layout.classes, load_logits(source, index < layout.classes), -float("inf"))
            higher = tl.maximum(top, tl.max(x))
            shift = tl.where(higher == -float("inf"), 0, higher)  # while every class so far is ruled out
            total = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift))
            top = higher
            first += CLASSES
        tl.store(normalisers + 2 * sample, top)
        tl.store(normalisers + 2 * sample + 1, total)
        sample += 1
    tl.debug_barrier()


@triton.jit
def sigmoid(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The probability in float64, and its entropy. Both come from the rarer outcome, which keeps its precision."""
    size = tl.abs(x)
    odds = tl.exp(-size)
    total = 1 + odds
    rare = odds / total
    exact = total == 1
    log_total = tl.where(exact, odds, tl.log(total) * odds / tl.where(exact, 1, total - 1))  # Kahan's log1p
    p = tl.where(x > 0, 1 - rare.to(tl.float64), rare.to(tl.float64))
    return p, log_total + tl.where(odds == 0, 0, size) * rare


@triton.jit(do_not_specialize=["cells", "sample_stride", "row_stride", "count", "samples", "positions"])
def moments_kernel(
    logits: tl.tensor, layout: tl.tuple, cells: tl.int64, sample_stride: tl.int64, row_stride: tl.int64,
    means: tl.tensor, squares: tl.tensor, entropies: tl.tensor,
    normalisers: tl.tensor, count: tl.int32, samples: tl.int32, positions: tl.int64,
    LINK: tl.constexpr, CLASSES: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes all the classes of a few positions. It reads and writes their sums once for the whole chunk.

    `normalisers` is None unless a softmax spans several tiles; a program then has one position, and reads it twice.
    """
    program = tl.program_id(0).to(tl.int64)
    position = program * POSITIONS + tl.arange(0, POSITIONS)[None, :]
    row, cell = position // cells, position % cells
    start = logits + row * row_stride + cell * layout.cell_stride
    if normalisers is not None:
        normalisers += program * samples * 2
        store_normalisers(normalisers, start, samples, sample_stride, layout, CLASSES)

    share = 1 / (count + samples).to(tl.float64)
    joint_entropy = tl.zeros((1, POSITIONS), tl.float64)
    first = tl.zeros((), tl.int64)
    while first < layout.classes:
        index = first + tl.arange(0, CLASSES)[:, None]
        valid = (index < layout.classes) & (position < positions)
        place = (row * layout.classes + index) * cells + cell
        mean = tl.load(means + place, mask=valid, other=0)
        total = tl.zeros((CLASSES, POSITIONS), tl.float64)
        square = tl.zeros((CLASSES, POSITIONS), tl.float64)
        entropy = tl.zeros((CLASSES, POSITIONS), tl.float64)
        source = start + index * layout.class_stride
        sample = tl.zeros((), tl.int64)
        while sample < samples:
            x = load_logits(source + sample * sample_stride, valid)
            if LINK == "softmax":
                x = tl.where(index < layout.classes, x, -float("inf"))
                if normalisers is None:
                    weight = tl.exp(x - tl.max(x, 0, keep_dims=True))
                    p = weight / tl.sum(weight, 0, keep_dims=True)
                else:
                    p = tl.exp(x - tl.load(normalisers + 2 * sample)) / tl.load(normalisers + 2 * sample + 1)
                entropy -= (p * tl.log(tl.where(p == 0, 1, p))).to(tl.float64)
                value = p.to(tl.float64)
            elif LINK == "sigmoid":
                value, own_entropy = sigmoid(x)
                entropy += own_entropy.to(tl.float64)
            else:
                value = x.to(tl.float64)
            mean = tl.where(count + sample == 0, value, mean)
            deviation = value - mean
            total += deviation
            square += deviation * deviation
            sample += 1

        # With d = x - (the old mean), over n samples in all: mean += sum(d) / n; squares += sum(d^2) - sum(d)^2 / n.
        tl.store(means + place, mean + total * share, mask=valid)
        increase(squares + place, square - total * total * share, valid)
        if LINK == "softmax":
            joint_entropy += tl.sum(entropy, 0, keep_dims=True)
        elif LINK == "sigmoid":
            increase(entropies + place, entropy, valid)
        first += CLASSES
    if LINK == "softmax":
        increase(entropies + position, joint_entropy, position < positions)
