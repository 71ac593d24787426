"""From a stage to its operator."""

from importlib import import_module

from gridcep.operators.contract import Operator
from gridcep.plan.stage import Stage


def build_operator(stage: Stage) -> Operator:
    module, name = stage.operator.split(".")
    operator: Operator = getattr(import_module(f"gridcep.operators.{module}"), name)(stage)
    return operator
