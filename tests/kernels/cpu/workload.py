"""Checks the builds of the CPU library that the command line names. test_sanitizers.py and `make neon` run it."""

import sys
from pathlib import Path

import torch
from attention_cases import attention_call, check_call, token_call
from format_cases import NARROW, check_format
from hypothesis import HealthCheck, given, settings
from pipeline_cases import check_network
from strategies import conv_cases, drop_cases
from support import SPECS, check_conv, check_drop, check_gradients, check_reduction, make_conv
from test_cpu_activations import activated
from test_cpu_masks import LARGE

import structdrop_fast as sd
from structdrop_fast._kernels.cpu import library

seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)


@seeded
@given(drop_cases())
def masks(case):
    check_drop(*case)


@seeded
@given(conv_cases())
def convolutions(case):
    check_conv(make_conv(*case))
    check_gradients(*case)


torch.set_num_threads(2)
for path in sys.argv[1:]:
    with library.using(Path(path)), sd.use_backend("cpu"):
        masks()
        convolutions()
        check_reduction((4, 2, 5, 301), last=True)
        for index, shape in enumerate(LARGE):
            check_drop(shape, SPECS[-1], 0.2, sd.Key(0), last=index % 2)
        check_drop((2, 70, 300), SPECS[0], 0.3, sd.Key(0, stratified=True, samples=32), samples=2)
        check_conv(make_conv((1, 40, 37, 101), 70, 3, 1, (1, 1), SPECS[-1], sd.Key(0), {"norm", "residual"}))
        for channels in (19, 203):
            conv = make_conv((3, 37, 7, 9), channels, 3, 1, (1, 1), SPECS[-1], sd.Key(0), {"rows", "residual"})
            check_conv(activated(conv, "silu"))
        for seed in range(24):
            check_call(attention_call(seed)), check_call(token_call(seed)), check_format(NARROW[seed // 2 % 4], seed)
        for seed in range(50):
            check_network(seed)
    print("checked", path)
