"""`functional` and `reference` as plain functions."""

import inspect
import pickle

import pytest

import structdrop_fast as sd

# Written by the first release, in which the functions were bound methods.
GETATTR = b"\x80\x02c__builtin__\ngetattr\nq\x00c"
SPATIAL = b"structdrop_fast.reference._functions\nSpatialFunctions\n"
SPATIAL += b"q\x01)\x81q\x02}q\x03(X\n\x00\x00\x00_functionsq\x04c"
KERNELS, PLAIN = b"structdrop_fast.functional\n_Kernels\n", b"structdrop_fast.reference._functions\nFunctions\n"
DIMS = b"q\x05)\x81q\x06X\x05\x00\x00\x00_dimsq\x07K"
PICKLES = {
    sd.functional.dropout: KERNELS + b"q\x01)\x81q\x02X\x07\x00\x00\x00dropoutq\x03\x86q\x04Rq\x05.",
    sd.reference.drop_conv2d: PLAIN + b"q\x01)\x81q\x02X\x0b\x00\x00\x00drop_conv2dq\x03\x86q\x04Rq\x05.",
    sd.functional.drop_block2d: SPATIAL + KERNELS + DIMS + b"\x02ubX\n\x00\x00\x00drop_blockq\x08\x86q\tRq\n.",
    sd.reference.drop_channel3d: SPATIAL + PLAIN + DIMS + b"\x03ubX\x0c\x00\x00\x00drop_channelq\x08\x86q\tRq\n.",
}


@pytest.mark.parametrize("name", sd.functional.__all__)
def test_both_modules_define_it_alike(name):
    functions = [getattr(module, name) for module in (sd.functional, sd.reference)]
    assert inspect.signature(functions[0]) == inspect.signature(functions[1])
    for function in functions:
        assert (inspect.isfunction(function), function.__qualname__, bool(function.__doc__)) == (True, name, True)
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("function", PICKLES)
def test_a_released_pickle_opens(function):
    assert pickle.loads(GETATTR + PICKLES[function]) is function
