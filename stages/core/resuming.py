"""What surrounds a stage's training: its claim on the checkpoints, its curves, and its end."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path

from stages.core import checkpoints, paths, tracking
from stages.core.history import History
from stages.core.models import Placement
from stages.core.ranks import Ranks
from stages.core.running import Inputs
from stages.core.schema import Finetune


@contextmanager
def run(
    inputs: Inputs,
    settings: Finetune,
    curves: tuple[Path, Path],
    where: Placement,
    ranks: Ranks,
    tracker: tracking.Tracker | None = None,
) -> Iterator[tuple[checkpoints.Checkpoints, History]]:
    """Write the result inside it. The checkpoints are deleted only if all has gone well."""
    shared = f", on {ranks.count} ranks with {'fsdp' if ranks.sharded else 'ddp'}"
    print(f"training on {where.device} in {where.dtype}{shared * (ranks.count > 1)}")
    name = inputs.fingerprint(str(where), *map(version, ("torch", "transformers", "nncf", "peft")))
    suffix = "" if inputs.stage.endswith("finetune") else f"-{inputs.stage}"
    with (
        checkpoints.claimed(paths.checkpoints(), name, settings.checkpoint_seconds, ranks) as saved,
        tracking.training(tracker if ranks.leads else None, curves) as logged,
        closing(History(*curves, ranks.leads, suffix, logged)) as history,
    ):
        yield saved, history
        inputs.require_unchanged()  # If this fails, undoing the edit finds the finished run.
        saved.discard()
