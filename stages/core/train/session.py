"""What surrounds a stage's training: its claim on the checkpoints, its curves, and its end."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from stages.core import paths
from stages.core.model.devices import Placement
from stages.core.model.ranks import Ranks
from stages.core.pipeline.resuming import RunInputs
from stages.core.train import checkpoints, wandb_logging
from stages.core.train.history import History
from stages.core.train.settings import Finetune


@contextmanager
def run(
    inputs: RunInputs,
    settings: Finetune,
    curves: tuple[Path, Path],
    where: Placement,
    ranks: Ranks,
    tracker: wandb_logging.Tracker | None = None,
) -> Iterator[tuple[checkpoints.Checkpoints, History]]:
    """Yields the run's checkpoints and history. Write the result inside it.

    The checkpoints are deleted only if all has gone well.
    """
    shared = f", on {ranks.count} ranks with {'fsdp' if ranks.sharded else 'ddp'}"
    print(f"training on {where.device} in {where.dtype}{shared * (ranks.count > 1)}")
    name = inputs.fingerprint(str(where))
    stage, _, entry = inputs.stage.partition("@")
    suffix = f"-{entry}" if entry else "" if "tune" in stage else f"-{stage}"
    with checkpoints.claim(paths.checkpoints(), name, settings.checkpoint_seconds, ranks) as saved:
        with (
            wandb_logging.training(tracker if ranks.leads else None, curves) as logged,
            closing(History(*curves, ranks.leads, suffix, logged)) as history,
        ):
            yield saved, history
        inputs.require_unchanged()  # If this fails, undoing the edit finds the finished run.
        saved.discard()  # Last, since closing the log can take long enough to be killed in.
