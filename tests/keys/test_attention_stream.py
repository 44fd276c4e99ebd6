"""Version 2 of attention's masks is a stored format, and depends on neither length."""

import pytest
import torch

import structdrop_fast as sd
from structdrop_fast import _ops
from structdrop_fast._keys import Draw
from structdrop_fast.reference._philox import philox

KEY = sd.Key(11, site=3, call=1, sample=2, first_example=5)


def dropped(*shape, key=KEY, p=0.3):
    draw = Draw.of(key, shape[0], torch.device("cpu"))
    return _ops.drop_attention(torch.ones(shape), _ops.rate_tensor(p), draw) == 0


def test_it_is_the_documented_formula():
    mask = dropped(2, 3, 4, 70)
    for example, head, query, key in [
        (0, 0, 0, 0),
        *zip(*[torch.randint(n, (60,)).tolist() for n in mask.shape], strict=True),
    ]:
        position, number = key // 32 * 2**21 + query * 3 + head, 0
        for call in range(8):
            counter = torch.tensor([position, 5 + example, 2 + (call << 24), 3 << 16 | 1])
            for word in philox(counter.unbind(), torch.tensor(11)):
                number = 2 * number + (int(word) >> key % 32 & 1)
        assert mask[example, head, query, key] == (number < round(0.3 * 2**32))


@pytest.mark.parametrize("stratified", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "triton", "reference"])
def test_padding_changes_no_draw(backend, stratified):
    key = sd.Key(11, sample=2, stratified=stratified, samples=5)
    with sd.use_backend("reference"):
        whole, single = dropped(2, 3, 9, 70, key=key), dropped(2, 1, 2, 70, key=key)
    with sd.use_backend(backend):
        for queries, keys in [(9, 70), (4, 33), (1, 5), (5, 1)]:
            assert torch.equal(dropped(2, 3, queries, keys, key=key), whole[..., :queries, :keys])
        assert torch.equal(dropped(2, 1, 1, 70, key=key), single[:, :, :1])


def test_too_many_keys_are_refused():
    with pytest.raises(ValueError, match="65537 keys"):
        dropped(1, 1, 1, 2**16 + 1)
