"""CREATE MACRO. A call is replaced by the macro's expression before anything is bound."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass

from gridcep.sql import limits
from gridcep.sql.names import refuse_repeats
from gridcep.sql.syntax import Node


def expand_macros(statements: Sequence[Node]) -> None:
    """In place."""
    macros = {
        statement[0].text.casefold(): statement for statement in statements if statement.kind == "macro"
    }
    for macro in macros.values():
        refuse_repeats(macro[1].children, "parameter")
    expander = _Expander(macros)
    for statement in statements if macros else ():
        if statement.kind != "macro":
            statement.children = [expander.expanded(child, {}, (), 1) for child in statement]


@dataclass
class _Expander:
    macros: Mapping[str, Node]
    # The nodes that expansions have made: in all, and for the present outermost call.
    made: int = 0
    made_for_call: int = 0

    def expanded(self, node: Node, given: Mapping[str, Node], inside: tuple[str, ...], depth: int) -> Node:
        """A copy. `given` has the arguments of the innermost of the macros that the node is `inside`."""
        self.made += bool(inside)
        self.made_for_call = self.made_for_call + 1 if inside else 0
        if self.made > limits.TOKENS or self.made_for_call > limits.EXPRESSION_SIZE or depth > limits.NESTING:
            raise node.error("With its macros written out, this is too large. Split it into several steps.")
        if node.kind == "column" and (argument := given.get(node[0].text.casefold())):
            return self.expanded(argument, {}, ("",), depth)
        new = copy(node)
        new.children = [self.expanded(child, given, inside, depth + 1) for child in node]
        name = node[0].text.casefold() if node.kind == "function" else ""
        if name not in self.macros:
            return new
        _, parameters, body = self.macros[name]
        if name in inside:
            raise node.error(f"The macro {node[0].text} calls itself.")
        if len(new.children) != 1 + len(parameters.children) or new.find(
            "distinct", "star", "function_filter", "order_by"
        ):
            raise node.error(f"Write {node[0].text}{parameters.label}.")
        arguments = {
            own.text.casefold(): value for own, value in zip(parameters, new.children[1:], strict=True)
        }
        # The call's own text stays, as the name of its column.
        new.kind, new.children = "expansion", [self.expanded(body, arguments, (*inside, name), depth + 1)]
        return new
