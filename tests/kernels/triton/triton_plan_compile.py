"""Compile the kernels that plans launch, for a GPU that need not exist, and print the findings as JSON.

Run as `python triton_plan_compile.py 80 90` without TRITON_INTERPRET, and with tests/ in PYTHONPATH. `--sweep`
compiles every kernel of whole networks by both algorithms in place of the few variants, which takes minutes.
"""

import json
import os
import re
import subprocess
import sys
import tempfile

import torch
import triton
from fake_gpu import efficientnet, preact18, replay_of, resnet50
from torch import nn
from triton_compile import Driver, inspect
from triton_conv_compile import wgmmas

import structdrop_fast as sd


def grouped():
    layers = [nn.Conv3d(40, 40, 3, padding=1), nn.GroupNorm(4, 40), sd.DropBlock3d(0.1, 2), nn.PReLU(40)]
    return nn.Sequential(nn.Dropout3d(0.1), *layers)


def inverted():
    layers = [
        nn.Conv2d(64, 128, 1),
        nn.SiLU(),
        nn.Conv2d(128, 128, 5, 2, 2, groups=128),
        nn.BatchNorm2d(128),
        nn.GELU(),
    ]
    return nn.Sequential(nn.Dropout(0.1), nn.Hardswish(), *layers, nn.Dropout2d(0.1))


def convnext():
    from torchvision.models.convnext import CNBlock

    return nn.Sequential(nn.Dropout2d(0.1), CNBlock(96, 0.1, 0.1))


def unet3d():
    from monai.networks.nets import UNet

    return UNet(3, 1, 3, (16, 32, 64), (2, 2), num_res_units=2, dropout=0.1)


NETWORKS = {
    "preact": (preact18, (256, 3, 32, 32)),
    "grouped": (grouped, (2, 40, 16, 16, 16)),
    "inverted": (inverted, (8, 64, 28, 28)),
    "default-layout": (grouped, (2, 40, 16, 16, 16)),
    "convnext": (convnext, (8, 96, 14, 14)),
    "preact-block": (lambda: preact18("block"), (1, 3, 32, 32)),
    "preact-layer": (lambda: preact18("layer"), (256, 3, 32, 32)),
    "preact-float32": (lambda: preact18("element"), (64, 3, 32, 32)),
    "resnet50": (resnet50, (8, 3, 224, 224)),
    "unet3d": (unet3d, (1, 1, 64, 64, 64)),
    "efficientnet": (lambda: efficientnet().features[:4], (8, 3, 224, 224)),
}
# A network, an algorithm, a kernel, and which of its launches. After the first five, only for sm_90 unless in a sweep.
VARIANTS = {
    "3x3": ("preact", "fused", "boxed_conv_kernel", 3),
    "3x3-strided": ("preact", "fused", "gathered_conv_kernel", 4),
    "1x1-persistent": ("inverted", "fused", "boxed_conv_kernel", 0),
    "depthwise": ("inverted", "fused", "depthwise_conv_kernel", 0),
    "pointwise-drawn": ("grouped", "unfused", "pointwise_kernel", 1),
    "first": ("preact", "fused", "conv_kernel", 0),
    "pointwise": ("preact", "unfused", "pointwise_kernel", 2),
    "group-norm": ("grouped", "unfused", "group_norm_kernel", 0),
    "layer-norm": ("convnext", "unfused", "token_kernel", 0),
    "3x3x3-summing": ("grouped", "fused", "gathered_conv_kernel", 0),
    "join": ("grouped", "fused", "join_kernel", 0),
    "weights": ("default-layout", "fused", "weights_kernel", 0),
    "fold": ("inverted", "fused", "fold_kernel", 0),
    "maps": ("preact", "fused", "maps_kernel", 0),
    "measures": ("preact", "fused", "measures_kernel", 0),
}


def product_loop(kernel):
    """The machine instructions of the shortest loop that has a wgmma."""
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}
        listing = subprocess.check_output(
            [tools.cuobjdump.path, "-sass", file.name], text=True, env=environment, stderr=subprocess.DEVNULL
        )
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]*);", listing)
    number = {int(address, 16): at for at, (address, _) in enumerate(lines)}
    # Waiting for a barrier jumps to the end of the kernel and back, which is no loop.
    last = max(at for at, (_, text) in enumerate(lines) if "EXIT" in text)
    targets = [(re.search(r"\bBRA\b.*0x(\w+)", text), at) for at, (_, text) in enumerate(lines[:last])]
    loops = [[text for _, text in lines[number[int(to[1], 16)] : at + 1]] for to, at in targets if to]
    return min((loop for loop in loops if any("HGMMA" in text for text in loop)), key=len, default=[])


def report(kernel):
    ptx, found = kernel.asm["ptx"], inspect(kernel)
    loop = product_loop(kernel) if "wgmma.mma_async" in ptx else []
    return {name: found[name] for name in ("name", "registers", "spilled", "shared", "threads")} | {
        "stores": sorted(set(found["stores"])),
        "tensor_cores": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\.", ptx))),
        "tma": "cp.async.bulk.tensor" in ptx,
        "wgmmas": wgmmas(ptx),
        "loop": [len(loop), sum("HGMMA" in text for text in loop)],
    }


def reports(capability, sweep):
    triton.runtime.driver.set_active(Driver(capability))
    runs = {}

    def launches(network, algorithm):
        if (network, algorithm) not in runs:
            dtype = torch.float32 if "float32" in network else torch.bfloat16
            runs[network, algorithm] = replay_of(
                *NETWORKS[network], algorithm, dtype, capability // 10, last="default" not in network
            ).inside
        return [launch for launch in runs[network, algorithm] if launch.compile]

    if not sweep:
        for name, (network, algorithm, kernel, number) in list(VARIANTS.items())[: None if capability == 90 else 5]:
            kernel = kernel.replace("boxed", "gathered") if capability < 90 else kernel
            yield name, report([one for one in launches(network, algorithm) if one.name == kernel][number].compile())
        return
    seen = set()
    for network in NETWORKS:
        for algorithm in ("fused", "unfused"):
            for number, launch in enumerate(launches(network, algorithm)):
                if (kernel := launch.compile()).hash not in seen:
                    seen.add(kernel.hash)
                    yield f"{network}-{algorithm}-{number}", report(kernel)


if __name__ == "__main__":
    for capability in filter(str.isdigit, sys.argv[1:]):
        for name, found in reports(int(capability), "--sweep" in sys.argv):
            print(json.dumps({"capability": capability, "variant": name, **found}), flush=True)
