"""A file appears whole or not at all."""

import pytest

from structdrop_fast._files import PARTIAL_FILES, atomic


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with atomic(path) as file:
        file.write(b"new")
        file.flush()
        assert [partial.read_bytes() for partial in tmp_path.glob(PARTIAL_FILES)] == [b"new"]
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    with pytest.raises(TypeError), atomic(path) as file:
        file.write("text")
    assert [(left.name, left.read_bytes()) for left in tmp_path.iterdir()] == [("file", b"new")]
