"""Counts what the traced graphs take, so that a quantized export's size is known beforehand."""

from pathlib import Path
from typing import Any

import openvino

from stages.core.export import openvino_constants, openvino_graph

# A decoder's Reshape has a constant of at most three numbers, and equal constants are stored once.
_SHAPE_BYTES = 24


def of_trace(folder: Path, notes: dict[str, Any]) -> dict[str, Any]:
    """Returns the bytes of the export, with any towers in 8 bits, and those of each matrix in it.

    `matrices` has each one's bytes, and the number of constants that hold it. Vectors count each,
    since even equal ones may come to differ. So no export is larger than these figures imply.
    """
    total, matrices = 0, dict[str, list[int]]()
    for file in openvino_graph.files(folder):
        graph = openvino.Core().read_model(file)
        if openvino_graph.is_tower(file):
            openvino_graph.round_tower(graph)
        shapes, unnamed = set(), {}
        for node in openvino_constants.find(graph):
            key, size = openvino_graph.key(file, node), node.get_byte_size()
            names = notes["constants"].get(key, [[]])[0][:1]
            names += [name for own in notes["stacks"].get(key, ()) for name in own]
            if not names:
                unnamed[str(node.get_element_type()), hash(node.data.tobytes())] = size
                continue
            total += size
            if sum(length > 1 for length in node.get_output_shape(0)) > 1:
                shapes.add(tuple(node.get_output_shape(0)))
                for name in names:
                    bytes_, copies = matrices.get(name, (0, 0))
                    matrices[name] = [bytes_ + size // len(names), copies + 1]
        total += sum(unnamed.values()) + _SHAPE_BYTES * len(shapes)
    return {"bytes": total, "matrices": matrices}
