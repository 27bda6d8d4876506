from ._graph import HPUGraph, graph
from ._wrappers import input_hash, wrap_in_hpu_graph, wrap_in_hpu_graph_func

__all__ = ["HPUGraph", "graph", "input_hash", "wrap_in_hpu_graph", "wrap_in_hpu_graph_func"]
