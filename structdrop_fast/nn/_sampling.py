"""One Monte Carlo sample as one plain pass."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import _ops
from .._keys import Key, check_probability
from .._keys.state import Sampling, current, holder_of, sampling_of
from .._tree import Tree
from .._undo import Undo
from ._checks import check_dropout, check_model
from ._functional import VERSION, FunctionalDropout, functional_of
from ._masks import MaskLayer, drop_nested
from ._modes import enter_eval_mode
from ._patches import open_context
from ._sites import ExtraLayers, drop_path_of, is_named, masking_of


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
    functional: bool = True,
) -> Iterator[None]:
    """Within this context, `model` is in eval mode and its dropout samples. Unlike `MonteCarlo`, it has gradients.

    ```python
    with sd.sampling(model, seed=0, sample=7):
        y = model(x)  # MonteCarlo(model, seed=0).sample(x)[7]
    ```

    Without a seed, every call draws new masks from torch's generator. The model's own `eval` and `train` are called on
    entry and exit, and every module gets its training flag back. Only the thread that opened the context samples, and
    `torch.compile` is held off in all threads meanwhile. With a seed, exporting is refused: it would freeze one mask.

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
        functional: False leaves off the dropout that is not a known layer: `F.dropout`, attention's, `DropPath`.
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
    undo = Undo()
    try:
        with undo:
            enter_sampling(undo, model, None if seed is None else key, masks == "shared", extras, VERSION * functional)
            yield
    finally:  # in case Ctrl-C has struck as the block ended
        undo.close()


def enter_sampling(
    undo: Undo, model: nn.Module, key: Key | None, shared: bool, extras: ExtraLayers, functional: int
) -> Sampling:
    """`functional` is the version of functional dropout, or 0 to leave that off."""
    modules = list(model.modules())
    layers = [module for module in modules if masking_of(module) is not None]
    sites = {id(layer): site for site, layer in enumerate(layers)}
    named = [module for module in modules if id(module) not in sites and is_named(module, extras)] if extras else []
    paths = [module for module in modules if drop_path_of(module) and module not in named] if functional > 1 else []

    def bookmark(now: Sampling) -> Callable[[Undo], None]:
        dropout, key, calls = functional_of(now), now.key, now.calls.copy()
        owner = None if dropout is None else dropout.owner(sys._getframe())
        return lambda undo: resume(enter_sampling(undo, model, key, shared, extras, functional), calls, owner)

    state = Sampling(sites, {id(module): at for at, module in enumerate(modules)}, key, shared, current.get(), bookmark)

    def start_pass(*_: object) -> None:
        if holder_of(layers[0] if layers else model) is state:
            state.calls.clear()

    def mask_output(layer: nn.Module, _: object, output: Tensor) -> Tensor:
        """In eval mode another library's layer returns its input, so mask that."""
        is_site = id(layer) in sites
        masking = None if isinstance(layer, MaskLayer) else masking_of(layer) if is_site else drop_path_of(layer)
        if not (masking and masking.p) or (sampling_of if is_site else holder_of)(layer) is not state or layer.training:
            return output
        if isinstance(output, Tensor) and output.is_nested and masking.spec.kind == "element":
            return drop_nested(output, lambda ones: mask_output(layer, _, ones))
        masking.spec.check_input(output)
        rate, draw = _ops.rate_tensor(check_probability(masking.p)), state.draw(layer, masking.spec, output)
        return _ops.drop(output, masking.spec, rate, draw, getattr(layer, "inplace", False))

    enter_eval_mode(undo, model, training=named)
    open_context(undo, state)
    undo.callback(current.set, state.outer, thread_local=True)
    current.set(state)
    _prepend_hook(undo, model._forward_pre_hooks, start_pass)
    # On our own layers the hook only keeps torch's transformer layers off their fast path, which has no dropout.
    for layer in layers + paths:
        _prepend_hook(undo, layer._forward_hooks, mask_output)
    for module in modules:
        if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
            undo.set_attribute(module, "use_nested_tensor", False)
    if functional:
        FunctionalDropout(modules, state, layers + named + paths, functional).install(undo)
    return state


def resume(state: Sampling, calls: Mapping[int, int], owner: nn.Module | None) -> None:
    """Go on inside a call of `owner`, from a point of the pass where each site has masked so often."""
    state.calls = Counter(calls)
    if (dropout := functional_of(state)) is not None:
        dropout.outer_owner = owner


def _prepend_hook(undo: Undo, hooks: Tree, hook: Callable[..., object]) -> None:
    number = RemovableHandle(hooks).id
    undo.set_item(hooks, number, hook)
    hooks.move_to_end(number, last=False)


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
