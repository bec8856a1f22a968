"""Counts what the traced graphs take, so that a quantized export's size is known beforehand."""

from pathlib import Path
from typing import Any

import openvino

from stages.core.export import openvino_graph

# A decoder's Reshape has a constant of at most three numbers, and equal constants are stored once.
_SHAPE_BYTES = 24


def of_trace(folder: Path, notes: dict[str, Any]) -> dict[str, Any]:
    """Returns the bytes of the export, with any towers in 8 bits, and those of each matrix in it.

    `matrices` has each one's bytes, and the number of constants that hold it. Vectors count each,
    since even equal ones may come to differ. So no export is larger than these figures imply.
    """
    total, matrices = 0, dict[str, list[int]]()
    for file in openvino_graph.files(folder):
        graph, seen = openvino.Core().read_model(file), set()
        if openvino_graph.is_tower(file):
            openvino_graph.round_tower(graph)
        shapes = set()
        for node in (one for one in graph.get_ops() if one.get_type_name() == "Constant"):
            key, size = openvino_graph.key(file, node), node.get_byte_size()
            names = notes["constants"].get(key, [[]])[0][:1]
            names += [name for own in notes["stacks"].get(key, ()) for name in own]
            if not names:
                content = node.data.tobytes()
                total += size * ((str(node.get_element_type()), hash(content)) not in seen)
                seen.add((str(node.get_element_type()), hash(content)))
                continue
            total += size
            if sum(one > 1 for one in node.get_output_shape(0)) > 1:
                shapes.add(tuple(node.get_output_shape(0)))
                for name in names:
                    bytes_, copies = matrices.get(name, (0, 0))
                    matrices[name] = [bytes_ + size // len(names), copies + 1]
        total += _SHAPE_BYTES * len(shapes)
    return {"bytes": total, "matrices": matrices}
