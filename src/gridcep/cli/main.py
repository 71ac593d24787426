"""The `gridcep` command: loads the one subcommand that is asked for, and turns errors into exit statuses."""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from typing import Annotated

import typer

from gridcep.model.errors import Error

# Each has a module of its name in this package, with a function `command` or a Typer group `commands`.
COMMANDS = (
    "demo",
    "run",
    "inspect",
    "explain",
    "why",
    "place",
    "simulate",
    "serve",
    "deploy",
    "status",
    "stop",
    "rules",
    "quality",
)

_READ_PROGRAMS = ("run", "explain", "why", "place", "simulate", "serve", "deploy")
_INTERRUPTED = 130


class _WithoutPandas(MetaPathFinder):
    """Arrow imports pandas wherever it is installed, which takes longer than a small run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name == "pandas" and "nemreader" not in sys.modules:
            raise ModuleNotFoundError("gridcep's commands do not use pandas", name=name)


def main() -> None:
    # Nothing here multiplies matrices, and OpenBLAS would start a thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # On a small device. Arrow's own allocator holds some 35 MB more under load, and is chosen on import.
    if sys.argv[1:2] == ["serve"] and any(word.partition("=")[0] == "--node" for word in sys.argv):
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Users' own connectors and functions, and Ray, may need pandas.
    if sys.argv[1:2] != ["deploy"] and not any(
        "python:" in word or word.startswith("--function") for word in sys.argv
    ):
        sys.meta_path.insert(0, _WithoutPandas())
    try:
        _loaded(sys.argv[1:])(prog_name="gridcep")
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except MemoryError:
        sys.exit("There is not enough memory. `gridcep explain` shows which operators have unbounded state.")
    except OSError as error:
        sys.exit(": ".join(str(part) for part in (error.filename, error.strerror or error) if part))


def _loaded(arguments: Sequence[str]) -> typer.Typer:
    """Modules stay for good, so the collector need not look through them, then or at the exit."""
    gc.disable()
    try:
        return _application(arguments)
    finally:
        gc.freeze()
        gc.enable()


def _application(arguments: Sequence[str]) -> typer.Typer:
    application = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    application.callback()(_options)
    asked = arguments[0] if arguments else None
    for name in [asked] if asked in COMMANDS else () if asked == "--version" else COMMANDS:
        module = import_module(f"gridcep.cli.{name}")
        if hasattr(module, "commands"):
            application.add_typer(module.commands, name=name)
        else:
            application.command(name)(_with_flags(name, module.command))
    return application


def _with_flags(name: str, command: Callable[..., None]) -> Callable[..., None]:
    if name not in _READ_PROGRAMS:
        return command
    from gridcep.cli.program_options import with_program_flags

    return with_program_flags(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gridcep {version('gridcep')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Finds situations in event streams, and keeps a stated quality of service while it does."""
