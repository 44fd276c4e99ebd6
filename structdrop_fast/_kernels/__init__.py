"""Kernels behind one interface: describe a call as a `Pipeline` of fused ops, plan and bind it, and launch it often.

    schedule = select.plan(Pipeline.of(op))
    (y,) = select.bind(schedule)([x, weight], Context(workspace, state))

target      what a backend has to say, and the reference as one
select      the one place that picks a backend and an algorithm
unfused     the algorithm that leaves a convolution to PyTorch
autotune    when a GPU's schedules are timed; autotune_case times them, and autotune_cache keeps the results
fallback    replaces a kernel that does not compile
self_check  compares a backend with the reference
checks      nothing reaches native code without passing through here
"""
