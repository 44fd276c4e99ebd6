"""Like triton_compile.py, for what autotuning compiles ahead: `python triton_parallel_compile.py 80`."""

import json
import sys
import threading

import triton
from pointwise_cases import CASES
from triton_compile import TRITON, Driver

from structdrop_fast._ir.ops import Pipeline
from structdrop_fast._kernels import autotune

if __name__ == "__main__":
    threads = []
    triton.runtime.driver.set_active(Driver(int(sys.argv[1])))  # it has no means to launch
    triton.knobs.compilation.listener = lambda **compiled: threads.append(threading.current_thread())
    schedules = [TRITON.plan(Pipeline.of(CASES[name].op("meta"))) for name in ("relu", "gelu", "relu")]
    autotune._compile(schedules, TRITON.bind)
    found = {"compiled": len(threads), "in_main_thread": threads.count(threading.main_thread())}
    autotune._compile(schedules, TRITON.bind)
    print(json.dumps(found | {"compiled_later": len(threads) - found["compiled"]}))
