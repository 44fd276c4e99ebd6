"""How long `tune` takes for a ResNet-18 and 2,000 images of 32x32: `python -m bench.tune [torchvision] [preact]`.

The weights are random, with BatchNorm's statistics fitted, and labels are drawn from the model's softened predictions.
torchvision's network does 37 million multiply-adds for an image, and the PreAct one, with a CIFAR stem, 555 million.
"""

import sys
import time

import torch
import torchvision

import structdrop_fast as sd

MODELS = {
    "torchvision": lambda: torchvision.models.resnet18(num_classes=10),
    "preact": lambda: sd.models.preact_resnet(18, 10, dropout=None),
}


@torch.no_grad()
def main() -> None:
    for name in sys.argv[1:] or MODELS:
        torch.manual_seed(0)
        model, images = MODELS[name](), torch.randn(2000, 3, 32, 32)
        torch.optim.swa_utils.update_bn([images[:100]], model)
        logits = torch.cat([model.eval()(part) for part in images.split(100)])
        scale, head = 6 / logits.std(0).mean(), list(model.modules())[-1]
        head.weight *= scale
        head.bias.sub_(logits.mean(0)).mul_(scale)
        labels = torch.distributions.Categorical(logits=(logits - logits.mean(0)) * scale / 2).sample()
        start, used = time.perf_counter(), time.process_time()
        result = sd.tune(model, [(images, labels)], progress=False)
        seconds, used = time.perf_counter() - start, time.process_time() - used
        times = f"{seconds:.0f} s on {torch.get_num_threads()} threads, {used:.0f} s of CPU"
        print(f"{name}: {times}, {len(result.finalists) + len(result.dropped)} candidates; {result.winner.name} wins")


if __name__ == "__main__":
    main()
