"""From a stage to its operator."""

from importlib import import_module

from gridcep.operators.contract import Operator
from gridcep.plan.stage import Stage

# Stage kind -> module and class. A run loads only the operators that it uses.
_OPERATORS = {
    "source": ("basic", "SourceOperator"),
    "select": ("basic", "SelectOperator"),
    "union": ("basic", "UnionOperator"),
    "sort": ("basic", "SortOperator"),
    "match": ("match", "MatchOperator"),
    "situation": ("situation", "SituationOperator"),
    "silence": ("silence", "SilenceOperator"),
    "window": ("window", "WindowOperator"),
    "context": ("context", "ContextOperator"),
    "context_aggregate": ("context", "ContextAggregateOperator"),
    "throttle": ("context", "ThrottleOperator"),
    "lookup": ("lookup", "LookupOperator"),
    "agent": ("agent", "AgentOperator"),
    "alarm": ("alarm", "AlarmOperator"),
}


def build_operator(stage: Stage) -> Operator:
    module, name = _OPERATORS[stage.kind]
    operator: Operator = getattr(import_module(f"gridcep.operators.{module}"), name)(stage)
    return operator
