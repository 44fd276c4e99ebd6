"""What to tell a user whose copy of the package lacks a native library."""

from pathlib import Path

_KERNELS = Path(__file__).parent


def advice(kernels: str, remedy: str) -> str:
    """`remedy` gets the compiler. In the source folder Python finds the sources before any installed copy."""
    root = _KERNELS.parents[1]
    if (root / "csrc").is_dir() and not any(_KERNELS.rglob("*.so")):
        return (
            f"the {kernels} kernels were not built in the source folder {root}, from which the package was imported; "
            f"start Python elsewhere to use an installed copy, or {remedy} and run pip install -e . there"
        )
    return f"the {kernels} kernels were not built; {remedy}, then reinstall (pip install -v shows the build)"
