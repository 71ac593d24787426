"""From a stage to its operator."""

from collections.abc import Callable
from importlib import import_module

from gridcep.operators.contract import Crew, Operator
from gridcep.plan.stage import Stage


def build_operator(stage: Stage, crew: Crew | None = None) -> Operator:
    """With a crew, the operator may be one that neither sheds nor saves its state."""
    if crew is not None and stage.threaded_operator is not None:
        return _class_of(stage.threaded_operator)(stage, crew)
    return _class_of(stage.operator)(stage)


def _class_of(path: str) -> Callable[..., Operator]:
    module, name = path.split(".")
    made: Callable[..., Operator] = getattr(import_module(f"gridcep.operators.{module}"), name)
    return made
