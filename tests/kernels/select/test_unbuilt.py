"""The advice for a missing native library fits where the package was imported from."""

from structdrop_fast._kernels import unbuilt


def test_only_an_unbuilt_source_folder_is_blamed(tmp_path, monkeypatch):
    kernels = tmp_path / "structdrop_fast/_kernels"
    (kernels / "cpu").mkdir(parents=True)
    monkeypatch.setattr(unbuilt, "_KERNELS", kernels)
    assert "get nvcc, then reinstall" in unbuilt.advice("CUDA", "get nvcc")
    (tmp_path / "csrc").mkdir()
    assert f"in the source folder {tmp_path}," in unbuilt.advice("CUDA", "get nvcc")
    (kernels / "cpu/library.so").touch()
    assert "get nvcc, then reinstall" in unbuilt.advice("CUDA", "get nvcc")
