"""Compiles the hot loops. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

SOURCE = Path("src")


def compiled_modules() -> list[Extension]:
    """A module is compiled when its first line holds Cython's directives."""
    return [
        Extension(
            ".".join(path.relative_to(SOURCE).with_suffix("").parts),
            [str(path)],
            extra_compile_args=[] if os.name == "nt" else ["-O2", "-g0"],
        )
        for path in sorted(SOURCE.rglob("*.py"))
        if path.read_bytes().startswith(b"# cython:")
    ]


setup(
    ext_modules=cythonize(compiled_modules(), include_path=[str(SOURCE)], build_dir="build/c"),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
