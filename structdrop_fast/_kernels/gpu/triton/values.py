"""Device code for single values: their types, and the activations."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """A row of `ACTIVATIONS` that has no slope. ReLU and SiLU take any type, and the others float32."""
    if ACTIVATION == "relu":
        y = tl.maximum(y, tl.zeros_like(y), propagate_nan=tl.PropagateNan.ALL).to(y.dtype)
    elif ACTIVATION == "silu":
        y = widen(y)
        y /= 1 + tl.exp(-y)
    elif ACTIVATION == "relu6":
        y = _relu6(y)
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        y /= 1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == "hardswish":
        y *= _relu6(y + 3) * (1 / 6)
    elif ACTIVATION == "sigmoid":
        y = 1 / (1 + tl.exp(-y))
    elif ACTIVATION == "hardsigmoid":
        y = _relu6(y + 3) * (1 / 6)
    else:
        tl.static_assert(ACTIVATION == "identity", "an activation lacks its case here")
    return y


@triton.jit
def _relu6(y: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(y, 0.0, tl.PropagateNan.ALL), 6.0, tl.PropagateNan.ALL)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """`x` in the type that it is computed in: float32 for the half types."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def narrow(y: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`y` rounded to the nearest DTYPE, ties to even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter's own conversion truncates
        bits = y.to(tl.uint32, bitcast=True)
        bits = tl.where(y != y, 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        y = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return y.to(DTYPE)
