"""Compiles the hot loops and the grammar. Everything else about the package is in pyproject.toml."""

import os
import runpy
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

SOURCE = Path("src")
# Cython's support code, compiled once instead of into every module.
SUPPORT = "gridcep.model._cython_support"
FLAGS = [] if os.name == "nt" else ["-O2", "-g0"]


def compiled_modules() -> list[Extension]:
    """A module is compiled when its first line holds Cython's directives."""
    modules = [
        Extension(
            ".".join(path.relative_to(SOURCE).with_suffix("").parts), [str(path)], extra_compile_args=FLAGS
        )
        for path in sorted(SOURCE.rglob("*.py"))
        if path.read_bytes().startswith(b"# cython:")
    ]
    return [*modules, Extension(SUPPORT, ["_cython_support.c"], extra_compile_args=FLAGS)]


runpy.run_path(str(SOURCE / "gridcep" / "sql" / "tables.py"))["load"]()
setup(
    ext_modules=cythonize(
        compiled_modules(),
        include_path=[str(SOURCE)],
        build_dir="build/c",
        shared_utility_qualified_name=SUPPORT,
        show_all_warnings=False,
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
