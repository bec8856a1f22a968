"""What one process holds during a training step, against each of several `fsdp` ranks.

It counts every tensor that is alive in the process, whoever holds it, at the two moments at which
most are: when the model has all its gradients, and when the optimizer is about to step.
"""

import argparse
import gc
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

from benchmarks import in_memory
from stages.core.data import examples
from stages.core.model import devices, fsdp, loading
from stages.core.model.ranks import Ranks
from stages.core.pipeline import checks, failures, pinning, pins
from stages.core.pipeline.sections import Runtime
from stages.core.pipeline.settings import Params
from stages.core.quant import artifact
from stages.core.quant.settings import Compress
from stages.core.train import loop, optimizers
from stages.core.train.learner import Learner
from stages.core.train.objectives import CrossEntropy, TokenObjective
from stages.core.train.settings import Finetune
from stages.core.train.trainable import full_weights, peft_lora

RECIPES = {
    "adapters": "INT4, adapters",
    "full": "INT4, full weights",
    "float-adapters": "Float, adapters",
    "float-full": "Float, full weights",
}
_SETTINGS = Compress(init="rtn")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Params().model)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    options = parser.parse_args()
    if options.processes < 2:
        parser.error("--processes must be 2 or more")
    runtime = Runtime(device=options.device)
    count = checks.process_count(options.processes, runtime, torch.cuda.device_count())
    checkpoint = pins.fetch(pinning.pin_model("--model", options.model))
    held = measure(checkpoint, options.only, count, runtime)
    print(f"\n{options.model}, {devices.placement(runtime).dtype}\n")
    print(f"| Recipe | One process, MB | Fullest of {count} ranks, MB | Ratio |\n|---|---|---|---|")
    for name, (alone, each) in held.items():
        print(f"| {RECIPES[name]} | {alone / 1e6:,.0f} | {each / 1e6:,.0f} | {each / alone:.2f} |")


def measure(
    checkpoint: Path, recipes: list[str], count: int, runtime: Runtime
) -> dict[str, tuple[int, int]]:
    """The bytes in one process, and in the fullest of `count` ranks."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fitted = in_memory.compress(loading.load(checkpoint), _tokens(1), _SETTINGS)
        artifact.write(folder / "compressed", fitted)
        for size in (1, count):
            spawn(_rank, (size, folder, checkpoint, recipes, runtime), size)

        def fullest(recipe: str, size: int) -> int:
            return max(int(file.read_text()) for file in folder.glob(f"{recipe}.{size}.*"))

        return {recipe: (fullest(recipe, 1), fullest(recipe, count)) for recipe in recipes}


def _tokens(count: int) -> examples.Examples:
    """Few, since activations are not what is measured."""
    row = np.arange(2, 18, dtype=np.int32)
    return examples.join(examples.Example(row, row < row[-1]) for _ in range(count))


def _rank(
    index: int, count: int, folder: Path, checkpoint: Path, recipes: list[str], runtime: Runtime
) -> None:
    where, ranks = devices.placement(runtime), Ranks(index, count, count > 1)
    if cuda := where.device.type == "cuda":
        torch.cuda.set_device(index)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend, store = "cpu:gloo,cuda:nccl" if cuda else "gloo", (folder / f"store{count}").as_uri()
    dist.init_process_group(backend, store, rank=index, world_size=count)
    for recipe in recipes:
        before = live_bytes(where.device)
        most = _most_held(_learner(recipe, checkpoint, folder, where, ranks))
        (folder / f"{recipe}.{count}.{index}").write_text(str(most - before))
    dist.destroy_process_group()


def _learner(
    recipe: str, checkpoint: Path, folder: Path, where: devices.Placement, ranks: Ranks
) -> Learner:
    model = loading.load_on_host(checkpoint, where.dtype)
    if recipe == "float-adapters":
        return peft_lora.learner(model, _SETTINGS.lora_rank, 0, where, ranks)
    if recipe == "float-full":
        return full_weights.of_all(model, where, ranks)
    start = artifact.read(folder / "compressed")
    return in_memory.through_quantizers(model, start, _SETTINGS, where, ranks, recipe == "full")


def _most_held(learner: Learner) -> int:
    count, settings, seen = learner.ranks.count, Finetune(), []
    task = TokenObjective(_tokens(count), CrossEntropy(None))
    optimizer = optimizers.make_optimizer(learner, settings, 1e-5)
    loop.take_step(learner, optimizer, task, range(count), settings)  # makes AdamW's state
    backpropagate = learner.backpropagate

    def watched() -> None:
        seen.append(live_bytes(learner.model.device))
        backpropagate()
        seen.append(live_bytes(learner.model.device))

    with mock.patch.object(learner, "backpropagate", watched):
        loop.take_step(learner, optimizer, task, range(count), settings)
    return max(seen)


def live_bytes(device: torch.device) -> int:
    """Returns the size of all tensors on `device` that anything in this process holds."""
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), Tensor)]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    storages = (fsdp.local(t).untyped_storage() for t in tensors if t.device.type == device.type)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


if __name__ == "__main__":
    failures.run(main)
