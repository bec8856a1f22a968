"""Keeps experts in their files while Transformers loads the rest.

It would stack or realign them, which takes the memory of nearly the whole model. So it gets
stand-ins that take none, and `experts.split` puts the mapped matrices in their place.
"""

import re
from collections import defaultdict

from torch import Tensor, nn

from stages.core.model import experts

_KEY = re.compile(r"(.+?\.\d+\.)((?:\w+\.)?experts)\.(\d+)\.(\w+)\.weight")
_SPELLINGS = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]


def has_experts(stored: dict[str, Tensor]) -> bool:
    """Whether the checkpoint has any, stacked or apart."""
    return any(".experts." in key for key in stored)


def with_stand_ins(
    stored: dict[str, Tensor], skeleton: nn.Module
) -> tuple[dict[str, Tensor], experts.Apart]:
    """Returns the checkpoint with stand-ins for the skeleton's stacks, and what each stands for."""
    keys: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_KEY.fullmatch, stored)):
        keys[match[1]][int(match[3])][match[4]] = match[0]
    given, apart = dict(stored), {}
    for name, module in skeleton.named_modules():
        if not isinstance(module, experts.Experts):
            continue
        for key, names in module.stacks().items():
            if (stack := given.get(f"{name}.{key}")) is not None and stack.ndim == 3:
                given[f"{name}.{key}"] = stack.new_zeros(()).expand(stack.shape)
                apart[f"{name}.{key}"] = experts.unstacked(module.native, stack, len(names[0]))
        block = next((one for one in keys if name.startswith(one)), "")
        own = [keys[block][number] for number in range(len(module))]
        for *ups, down in _SPELLINGS:
            if all(one.keys() == {*ups, down} for one in own):
                for key, layers in {"gate_up_proj": ups, "down_proj": [down]}.items():
                    parts = [[given.pop(one[layer]) for layer in layers] for one in own]
                    shape = len(parts), sum(map(len, parts[0])), parts[0][0].shape[1]
                    given[f"{name}.{key}"] = parts[0][0].new_zeros(()).expand(shape)
                    apart[f"{name}.{key}"] = parts
    return given, apart
