"""Text→image recall of a finished embedding run, on the photographs inside scikit-image.

The captions are model-written.
"""

import argparse
import contextlib
import importlib.util
import statistics
from collections.abc import Iterator
from pathlib import Path

from stages.core import errors, paths
from stages.core.embedding import base_models, evaluation, prompt_tokens
from stages.core.embedding.base_models import TorchEmbedder
from stages.core.embedding.embedder import Embedder
from stages.core.model import devices
from stages.core.pipeline import artifacts, failures, pins
from stages.core.pipeline.sections import Runtime

CAPTIONS = {
    "astronaut.png": "An astronaut in an orange suit smiles in front of a flag.",
    "brick.png": "Rows of bricks with mortar between them.",
    "camera.png": "A man in a dark coat looks through a camera on a tripod.",
    "chelsea.png": "The face of a tabby cat with green eyes.",
    "clock_motion.png": "A blurred round clock on a wall.",
    "coffee.png": "A cup of espresso on a saucer with a spoon.",
    "coins.png": "Old coins laid out in rows.",
    "grass.png": "A patch of grass seen from above.",
    "gravel.png": "Small stones cover the ground.",
    "hubble_deep_field.jpg": "Distant galaxies in a black sky.",
    "ihc.png": "Stained tissue under a microscope.",
    "moon.png": "Craters on the surface of the moon.",
    "motorcycle_left.png": "A red motorcycle is parked in a garage.",
    "page.png": "A page of printed text from a book.",
    "retina.jpg": "Blood vessels at the back of an eye.",
    "rocket.jpg": "A rocket stands on its launch pad at dusk.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("embed"), help="of the finished run")
    folder = parser.parse_args().folder
    if not (folder / paths.MODEL).is_dir():
        parser.error(f"{folder} has no {paths.MODEL}. Run `dvc repro` there first.")
    package = importlib.util.find_spec("skimage")
    if not package or not package.origin:
        parser.error("scikit-image is not installed. Run `make peers`.")
    photographs = Path(package.origin).parent / "data"
    with contextlib.chdir(folder):
        print(table({photographs / name: caption for name, caption in CAPTIONS.items()}))


def table(captions: dict[Path, str]) -> str:
    """For the run in the current folder."""
    rows = [["Model", "Recall at 1", "at 10", "Centred, at 1", "at 10"], ["---"] * 5]
    targets = [[number] for number in range(len(captions))]
    for name, embedder in _embedders():
        plain = embedder.texts(list(captions.values())), embedder.images(list(captions))
        rows.append([name])
        for queries, gallery in (plain, map(evaluation.centred, plain)):
            places = evaluation.target_ranks(queries, gallery, targets)
            rows[-1] += [f"{statistics.fmean(place <= k for place in places):.2f}" for k in (1, 10)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _embedders() -> Iterator[tuple[str, Embedder]]:
    checkpoint, where = pins.fetch(pins.read(paths.MODEL_PIN)), devices.placement(Runtime())
    prompter = prompt_tokens.read_prompter(paths.PROMPTER)
    if not prompter.sees:
        raise errors.UserError("this run's model cannot see. Set `model` to a LLaVA or a SmolVLM.")
    base = artifacts.read_manifest(paths.ADAPTER)["base"]
    yield (
        "Untuned",
        TorchEmbedder(base_models.load(checkpoint, base, where).to(where.device), prompter),
    )
    yield "Adapter", TorchEmbedder(base_models.tuned(checkpoint, paths.ADAPTER, where), prompter)
    yield "Export", Embedder(paths.MODEL, trust_remote_code=pins.may_run_code())


if __name__ == "__main__":
    failures.run(main)
