"""No module imports itself through others, even inside a function or only for type checking."""

from graphlib import TopologicalSorter

import grimp


def test_the_modules_can_be_ordered_so_that_each_imports_only_earlier_ones():
    graph = grimp.build_graph("fit", "placement", "serve_apps", "roost", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A CycleError names the circle.
    assert order.index("fit.plan") < order.index("placement.simulator.cluster.world")
