"""The GPU kernels of a plan: chains, and convolutions that end in one. `_keys.chain` says what a chain is.

descriptions    what a call is
code            a chain as the instructions that kernels take
launches        checks operands, and finds each instruction's argument
routes          a convolution as one kernel of ours, or as PyTorch's between two chains
dispatch        picks the backend and the route
trials          the made-up call on which routes are tried
self_check      compares the kernels with the reference
"""
