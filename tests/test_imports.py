from graphlib import CycleError, TopologicalSorter

import grimp
import pytest

# This one goes when a unit's input channel no longer names the unit.
KNOWN = {("gridcep.node.lane", "gridcep.node.unit")}


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those only for type checkers, count too."""
    graph = grimp.build_graph("gridcep", cache_dir=None)
    imports = {
        module: {
            each for each in graph.find_modules_directly_imported_by(module) if (module, each) not in KNOWN
        }
        for module in graph.modules
    }
    assert len(imports) > 100
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
