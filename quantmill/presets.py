"""Merges a preset into params.yaml, and keeps that file's comments."""

import re
from pathlib import Path

from quantmill import params_file
from quantmill.params_file import RECORD, UNSET, ParamsError, Values, shown

# One recipe takes the place of another. The other shipped presets add to whatever is there.
_RECIPES = ("benchmark", "chat", "cpu", "distill", "e5v", "gpu", "qat", "spinquant")
_SHIPPED = (*_RECIPES, "npu", "quick")
# No shipped preset touches any of a group once the user has set one of them.
_USERS_OWN = [
    r"model|teacher\.model|prompts\..*",
    r"data\.(source|test|config|split|format|column|prompts)",
    r"(wwb|selection)\.(prompts|similarity_model)|lm_eval\.(tasks|folder)",
    r"evaluate\.(pairs|triplets|retrieval|fashioniq_split)",
]


def use(folder: Path, name: str) -> list[str]:
    """Returns one line for each value that changed, and for each of the user's that was kept."""
    target = params_file.locate(folder)
    available = {file.stem: file for file in sorted((folder / "presets").glob("*.yaml"))}
    if name not in available:
        raise ParamsError(f"presets/ has no {name}.yaml. Choose from: {', '.join(available)}.")

    text = params_file.read(target)
    record = RECORD.search(text)
    params = params_file.parse(RECORD.sub("", text), target)
    present, preset = params_file.flat(params), _values(available[name])
    shipped = params_file.shipped_values(params_file.is_for_embeddings(params))
    _require_known(preset, shipped | present)

    start = shipped | present
    if name in _RECIPES and record and record[1] in available:
        earlier = _values(available[record[1]])
        start |= {k: shipped[k] for k in record[2].split() if start.get(k) == earlier.get(k, UNSET)}
    kept = _users_own(start, shipped) if name in _SHIPPED else set()
    asked = shipped | preset if name == "cpu" else preset
    wanted = start | {key: value for key, value in asked.items() if key not in kept}

    lines = []
    for key, value in wanted.items():
        if value != (shipped | present)[key]:
            lines.append(f"{key}: {shown(present.get(key, UNSET))} -> {shown(value)}")
            section, _, last = key.rpartition(".")
            (params.setdefault(section, {}) if section else params)[last] = value
        elif key in preset and preset[key] != value:
            lines.append(f"{key}: stays {shown(value)}, to suit your model, data or objective")

    header = record[0] if record else ""
    if name in _RECIPES:
        changed = [key for key in preset if wanted[key] != start[key]]
        header = params_file.record(name, changed)
    params_file.write(target, header + params_file.dump(params))
    return lines


def _users_own(values: Values, shipped: Values) -> set[str]:
    groups = [[key for key in shipped if re.fullmatch(pattern, key)] for pattern in _USERS_OWN]
    chosen = {key for key in shipped if shipped[key] not in (values[key], [values[key]])}
    return {key for group in groups if chosen.intersection(group) for key in group}


def _require_known(preset: Values, known: Values) -> None:
    for key in preset:
        if any(other.startswith(f"{key}.") for other in known):
            raise ParamsError(f"{key} is a section, and the preset gives it a value. Mend that.")
        if key not in known:
            raise ParamsError(f"the preset sets {key}, which is no parameter. Mend its spelling.")


def _values(path: Path) -> Values:
    return params_file.flat(params_file.parse(params_file.read(path), path))
