"""One Monte Carlo sample as one plain pass."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from .. import _ops
from .._keys import Key, check_probability
from .._keys.state import Sampling, current, holder_of, open_contexts, sampling_of
from ._checks import check_dropout, check_model
from ._functional import FunctionalDropout
from ._masks import MaskLayer, drop_nested
from ._modes import eval_mode
from ._sites import ExtraLayers, is_named, masking_of, stochastic_layers

_lock = threading.Lock()
_stance = contextlib.ExitStack()


@contextlib.contextmanager
def sampling(
    model: nn.Module,
    *,
    seed: int | None = None,
    sample: int = 0,
    first_example: int = 0,
    masks: str = "independent",
    stratified: bool = False,
    samples: int | None = None,
    extra_layers: Iterable[type[nn.Module] | nn.Module] = (),
    functional: bool = False,
) -> Iterator[None]:
    """Within this context, `model` is in eval mode and its stochastic layers sample.

    With a seed, every call of `model` gives sample number `sample`, as `MonteCarlo(model, seed=seed).sample` does.
    Without one, every call draws new masks from torch's generator. The model's own `eval` and `train` are
    called on entry and exit, and every module gets its training flag back.

    Layers sample only in the thread that opened the context, and `torch.compile` is held off in all threads meanwhile.
    With a seed, exporting and activation checkpointing are refused, since they would freeze or change the masks. A
    layer that is always on, such as baal's `Dropout`, need not be in `extra_layers`.

    With `functional`, these sample: `F.dropout(x, p, self.training)`, also through a helper; `self.p if self.training
    else 0.0` as a rate; `if self.training:` around nothing but dropout; and dropout that is always on. `F.dropout(x, p,
    False)`, `F.alpha_dropout` and an RNN's dropout stay off. A test of the flag is judged from the function's source
    file; without one only the first form samples, and attention warns. While the model's Python runs, `training` is a
    property of `nn.Module`, which gives other models and threads their plain flags. Activation checkpointing is
    refused.

    Args:
        model: the module that will be called.
        seed: from 0 to 2**64 - 1, or None.
        sample: the number of the sample.
        first_example: the number of the batch's first row.
        masks: "independent" gives each example its own masks, "shared" gives all the same ones.
        stratified: give a sample of `MonteCarlo(model, samples, stratified=True)`. It needs `seed` and `samples`.
        samples: how many samples there are.
        extra_layers: other stochastic layers, as classes or modules. They run in training mode, so they draw from
            torch's generator and not from `seed`.
        functional: also sample dropout that is not a module: `F.dropout` and its kin, and attention's.
    """
    check_model(model)
    extras = check_extra_layers(extra_layers)
    check_functional(functional)
    key = Key(
        0 if seed is None else seed,
        sample=sample,
        first_example=first_example,
        masks=masks,
        stratified=stratified,
        samples=samples,
    )
    if stratified:
        if seed is None:
            raise ValueError("stratified=True needs a seed, the same for all samples, got seed=None")
        check_stratifiable(model, extras)
    check_dropout(model)
    modules, layers = list(model.modules()), stochastic_layers(model)
    sites = {id(layer): site for site, layer in enumerate(layers)}
    indices = {id(module): index for index, module in enumerate(modules)}
    state = Sampling(sites, indices, None if seed is None else key, masks == "shared", current.get())

    def start_pass(*_: object) -> None:
        if holder_of(layers[0] if layers else model) is state:
            state.calls.clear()

    def mask_output(layer: nn.Module, _: object, output: Tensor) -> Tensor:
        """In eval mode another library's layer returns its input, so mask that."""
        masking = None if isinstance(layer, MaskLayer) else masking_of(layer)
        if masking is None or masking.p == 0 or sampling_of(layer) is not state or layer.training:
            return output
        if isinstance(output, Tensor) and output.is_nested and masking.spec.kind == "element":
            return drop_nested(output, lambda ones: mask_output(layer, _, ones))
        masking.spec.check_input(output)
        rate, draw = _ops.rate_tensor(check_probability(masking.p)), state.draw(layer, masking.spec, output)
        return _ops.drop(output, masking.spec, rate, draw, getattr(layer, "inplace", False))

    with contextlib.ExitStack() as stack:
        named = [module for module in modules if extras and id(module) not in sites and is_named(module, extras)]
        stack.enter_context(eval_mode(model, training=named))
        stack.enter_context(_opened(state))
        stack.callback(current.reset, current.set(state))
        stack.enter_context(model.register_forward_pre_hook(start_pass, prepend=True))
        # On our own layers the hook only keeps torch's transformer layers off their fast path, which has no dropout.
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(mask_output, prepend=True))
        for module in modules:
            if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
                stack.callback(setattr, module, "use_nested_tensor", True)
                module.use_nested_tensor = False
        if functional:
            stack.enter_context(FunctionalDropout(model, state, extras, on=True).opened())
        yield


def check_functional(functional: object) -> bool:
    if not isinstance(functional, bool):
        raise TypeError(f"functional must be True or False, got {functional!r}")
    return functional


def check_extra_layers(layers: object) -> ExtraLayers:
    found = (layers,) if isinstance(layers, nn.Module) or not isinstance(layers, Iterable) else tuple(layers)
    for layer in found:
        if not (isinstance(layer, nn.Module) or (isinstance(layer, type) and issubclass(layer, nn.Module))):
            raise TypeError(f"extra_layers must hold modules or module classes, got {layers!r}")
    return found


def check_stratifiable(model: nn.Module, extras: ExtraLayers) -> None:
    for name, module in model.named_modules():
        if is_named(module, extras) and masking_of(module) is None:
            raise ValueError(
                f"stratified=True cannot stratify {type(module).__name__} ({name or 'the model'}): extra_layers draw "
                "from torch's generator. Leave it out of extra_layers, or use stratified=False"
            )


@contextlib.contextmanager
def _opened(state: Sampling) -> Iterator[None]:
    """Holds torch.compile off while any thread samples: compiled code would see neither the keys nor the hooks."""
    with _lock:
        if not open_contexts:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        open_contexts.append(state)
    try:
        yield
    finally:
        with _lock:
            open_contexts.remove(state)
            if not open_contexts:
                _stance.close()
