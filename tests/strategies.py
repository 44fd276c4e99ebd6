"""Random cases for the property tests."""

import dataclasses

from hypothesis import strategies as st
from support import DTYPES

import structdrop_fast as sd
from structdrop_fast._keys import MaskSpec

specs = st.one_of(
    st.just(MaskSpec("element")),
    st.just(MaskSpec("channel")),
    st.sampled_from([MaskSpec.layer("row"), MaskSpec.layer("batch")]),
    *[
        st.builds(
            MaskSpec.block,
            st.just(0),
            st.integers(1, 6),
            st.just(1e-6),
            st.booleans(),
            st.sampled_from(["expected", "batch"]),
            st.booleans(),
        )
    ]
    * 2,
)
rates = st.sampled_from([0.1, 0.25, 0.37, 0.5, 0.9, 1.0, 1e-12])
independent_keys = st.builds(
    sd.Key,
    st.integers(0, 2**64 - 1),
    site=st.integers(0, 2**16 - 1),
    call=st.integers(0, 2**16 - 1),
    sample=st.integers(0, 2**24 - 5),
    first_example=st.integers(0, 2**32 - 99),
    masks=st.sampled_from(["independent", "shared"]),
)


def stratify(key, samples):
    return dataclasses.replace(key, sample=key.sample % samples, stratified=True, samples=samples)


stratified_keys = st.builds(stratify, independent_keys, st.integers(1, 40) | st.integers(1, 2**14))
keys = st.booleans().flatmap(lambda first: independent_keys if first else independent_keys | stratified_keys)


@st.composite
def drop_cases(draw):
    space = draw(st.lists(st.sampled_from([1, 2, 3, 4, 7, 8, 9, 17]), max_size=3))
    shape = (draw(st.integers(1, 4)), draw(st.sampled_from([1, 2, 3, 8, 31, 32, 33, 72, 129])), *space)
    options = (st.sampled_from(DTYPES), st.booleans(), st.integers(1, 3))
    return shape, draw(specs), draw(rates), draw(keys), *[draw(option) for option in options]


@st.composite
def conv_cases(draw):
    """The arguments of `support.make_conv`."""
    taps = draw(st.sampled_from([3, 3, 1]))
    padding = (draw(st.integers(0, 3)), draw(st.integers(0, 2)))
    size = [draw(st.integers(max(1, taps - 2 * pad), 19)) for pad in padding]
    channels = [draw(st.sampled_from([1, 3, 8, 17, 32, 40, 67, 130])) for _ in range(2)]
    extras = st.sets(st.sampled_from(["norm", "relu", "scale", "shift", "rows", "residual", "shared", "final relu"]))
    shape = (draw(st.integers(1, 3)), channels[0], *size)
    return shape, channels[1], taps, draw(st.integers(1, 2)), padding, draw(st.none() | specs), draw(keys), draw(extras)
