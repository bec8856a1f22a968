"""`quantmill check`: holds the checkout to the verdict's record, and prints the verdict.

It exits with 1 if a gate fails, and with 2 if the verdict is not about this checkout. It needs no
torch, and neither the network nor any artifact but an export.
"""

import json
import sys
from pathlib import Path
from typing import Any

from stages.core import params, paths
from stages.core.embedding import settings as embedding
from stages.core.errors import UserError
from stages.core.pipeline import digests, failures, keys, presence, provenance
from stages.core.pipeline.provenance import Record
from stages.core.report import pages

_SHOWN, _ABSENT = 3, 10  # names in a sentence; `--json` has all


def outcome() -> dict[str, Any]:
    """Returns the exit `status`, the verdict or an `error`, and what has changed or is unseen."""
    seen: dict[str, Any] = {"changed": [], "absent": [], "other_libraries": {}}
    try:
        record = provenance.read_verdict()
        seen = _held_against_checkout(record)
        if seen["changed"]:
            raise UserError(
                f"the results are out of date, since these have changed: {_some(seen['changed'])}. "
                f"{_remedy(seen, record)}"
            )
        if record["exports"].keys() <= set(seen["absent"]):
            first = next(iter(record["exports"]))
            raise UserError(f"no export is here. Run `dvc pull {first}`, or `dvc repro`.")
    except UserError as error:
        return {"status": 2, "passed": None, "error": str(error), **seen}
    return {"status": int(not record["verdict"]["passed"]), **record["verdict"], **seen}


def _held_against_checkout(record: Record) -> dict[str, Any]:
    embeds = "stages.embed.evaluate" in record["code"]
    p = params.load_as(embedding.Params) if embeds else params.load()
    differences = provenance.compare(record, p)
    now = provenance.recipe("embed.evaluate" if embeds else "evaluate", p)
    changed, absent = differences.parameters + differences.inputs, differences.absent
    if not differences.parameters:  # Other formats would bring other code.
        for part in ("code", "derived"):
            then = record[part]
            changed += [name for name in then | now[part] if then.get(name) != now[part].get(name)]
    if not provenance.has_metrics(record):
        changed.append(str(paths.EVAL_METRICS))
    for folder, files in record["exports"].items():
        here = digests.listing(Path(folder)) if Path(folder).exists() else {}
        if (state := presence.files_state(here, files)) != "same":
            (absent if state == "absent" else changed).append(folder)
    # They are the machine's and not the checkout's, and the model is as good without them.
    libraries = {
        name: {"recorded": version, "here": keys.version(name)}
        for name, version in record["libraries"].items()
        if keys.version(name) not in ("", version)
    }
    return {"changed": changed, "absent": absent, "other_libraries": libraries}


def _remedy(seen: dict[str, Any], record: Record) -> str:
    if set(seen["changed"]) <= record["exports"].keys():
        return "Run `dvc checkout --force` or `dvc pull --force`, which restores what was judged."
    lacks_inputs = set(seen["absent"]) & record["inputs"].keys()
    where = f" on a machine that has {_some(sorted(lacks_inputs))}" if lacks_inputs else ""
    return f"Run `dvc repro`{where}, and check again."


def _some(names: list[str], most: int = _SHOWN) -> str:
    return ", ".join(names[:most]) + f", and {len(names) - most} more" * (len(names) > most)


def _print(result: dict[str, Any]) -> None:
    if result["status"] == 2:
        print(f"error: {result['error']}", file=sys.stderr)
        return
    print(pages.verdict_text(result))
    if absent := result["absent"]:
        print(f"\nThese are absent here, and so were not checked: {_some(absent, _ABSENT)}.")
    if libraries := result["other_libraries"]:
        versions = [f"{name} {v['recorded']} (here {v['here']})" for name, v in libraries.items()]
        print(
            f"\nThe model was made with {', '.join(versions)}. "
            "With the versions here, `dvc repro` would make it anew."
        )


def main(as_json: bool = False) -> int:
    """Returns the exit status."""
    result = outcome()
    for_programs = {name: value for name, value in result.items() if name != "table"}
    failures.run(lambda: print(json.dumps(for_programs, indent=2)) if as_json else _print(result))
    return int(result["status"])


if __name__ == "__main__":
    sys.exit(main("--json" in sys.argv))
