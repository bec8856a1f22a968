"""Tries a finished run on the photographs inside scikit-image.

An embedding model looks for each one by its caption, which is model-written. With `--describe`, a
run's GGUF files describe them in llama-mtmd-cli, and the original does so in Transformers.
"""

import argparse
import contextlib
import importlib.util
import itertools
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from transformers import AutoProcessor

from benchmarks import llama_cpp
from stages.core import errors, paths
from stages.core.data import served
from stages.core.embedding import base_models, evaluation, prompt_tokens
from stages.core.embedding.base_models import TorchEmbedder
from stages.core.embedding.embedder import Embedder
from stages.core.evaluation import wwb
from stages.core.formats.gguf import FILE, projector, writer
from stages.core.model import devices, loading
from stages.core.pipeline import artifacts, failures, pins
from stages.core.pipeline.sections import Runtime
from stages.core.quant.artifact import QuantizedModel

QUESTION = "Describe this picture in one sentence."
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
    parser.add_argument("--folder", type=Path, help="of the finished run")
    parser.add_argument("--describe", nargs="*", choices=CAPTIONS, help="these, or all of them")
    parser.add_argument("--tokens", type=int, default=32, help="in a description, at most")
    parser.add_argument("--whole", action="store_true", help="SmolVLM gets one tile, not up to 17")
    given = parser.parse_args()
    describes = given.describe is not None
    folder = given.folder or Path("." if describes else "embed")
    needed = paths.GGUF / projector.FILE if describes else paths.MODEL
    if not (folder / needed).exists():
        parser.error(f"{folder} has no {needed}. Run `dvc repro` there first.")
    package = importlib.util.find_spec("skimage")
    if not package or not package.origin:
        parser.error("scikit-image is not installed. Run `make peers`.")
    photographs = Path(package.origin).parent / "data"
    captions = {photographs / name: CAPTIONS[name] for name in given.describe or CAPTIONS}
    with contextlib.chdir(folder):
        print(
            descriptions([*captions], given.tokens, given.whole) if describes else table(captions)
        )


def descriptions(photographs: list[Path], tokens: int, is_whole: bool) -> str:
    """Returns how near each file's answers are to the original's, and then the answers.

    A file in float shows how much of the distance is llama.cpp's own, such as its resizing.
    """
    model = served.read(paths.PREFLIGHT, paths.MODEL_PIN)
    references = list(_in_transformers(model, photographs, tokens, is_whole))
    with tempfile.TemporaryDirectory() as folder:
        files = {file.stem: file for file in paths.GGUF.glob("*.gguf") if file.name != FILE}
        towers = files.pop(Path(projector.FILE).stem)
        if "F16" not in files:
            files["F16"], mapped = Path(folder, FILE), loading.load_mapped(model.checkpoint)
            writer.write_file(files["F16"], mapped, QuantizedModel(), writer.header_of(model))
        if is_whole:
            towers = Path(shutil.copyfile(towers, Path(folder, projector.FILE)))
            if edge := gguf.GGUFReader(towers, "r+").get_field("clip.vision.preproc_image_size"):
                edge.parts[-1][0] = 0
        answers = {
            name: [_in_llama_cpp(file, towers, photograph, tokens) for photograph in photographs]
            for name, file in sorted(files.items())
        }
    encoder = wwb.load_encoder(pins.fetch(pins.read(paths.WWB_ENCODER_PIN)))
    pairs = {name: (references, texts) for name, texts in answers.items()}
    if others := list(itertools.combinations(references, 2)):
        pairs["The original, on another photograph"] = (
            [a for a, _ in others],
            [b for _, b in others],
        )
    rows = [["Answers of", "Similarity to the original's", "The least", "The same words"]]
    for name, (expected, texts) in pairs.items():
        scores = wwb.similarity(encoder, expected, texts)
        same = f"{sum(map(str.__eq__, expected, texts))} of {len(texts)}"
        rows.append([name, f"{statistics.fmean(scores):.2f}", f"{min(scores):.2f}", same])
    names = [photograph.name for photograph in photographs]
    said = [list(row) for row in zip(names, references, *answers.values(), strict=True)]
    return f"{_markdown(rows)}\n\n{_markdown([['Photograph', 'Original', *answers], *said])}"


def _in_transformers(
    model: served.Served, photographs: list[Path], tokens: int, is_whole: bool
) -> Iterator[str]:
    original = loading.load_as_saved(model.checkpoint, torch.float32)
    processor = AutoProcessor.from_pretrained(model.checkpoint)
    processor.chat_template = model.exported_tokenizer().chat_template
    if is_whole:
        processor.image_processor.do_image_splitting = False
    for photograph in photographs:
        parts = [{"type": "image", "path": str(photograph)}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        (whole,) = original.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        answer = whole[inputs["input_ids"].shape[1] :]
        yield " ".join(processor.decode(answer, skip_special_tokens=True).split())


def _in_llama_cpp(file: Path, towers: Path, photograph: Path, tokens: int) -> str:
    asked = "--jinja", "--image", photograph, "-p", QUESTION, "-n", tokens, "--temp", 0
    run_as = "-t", torch.get_num_threads(), "-c", 8192, "--no-warmup"
    return " ".join(
        llama_cpp.run("mtmd-cli", "-m", file, "--mmproj", towers, *asked, *run_as).split()
    )


def _markdown(rows: list[list[str]]) -> str:
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(
        f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in ruled
    )


def table(captions: dict[Path, str]) -> str:
    """Returns the recall of the embedding run in the current folder."""
    rows = [["Model", "Recall at 1", "at 10", "Centred, at 1", "at 10"]]
    targets = [[number] for number in range(len(captions))]
    for name, embedder in _embedders():
        plain = embedder.texts(list(captions.values())), embedder.images(list(captions))
        rows.append([name])
        for queries, gallery in (plain, map(evaluation.centred, plain)):
            places = evaluation.target_ranks(queries, gallery, targets)
            rows[-1] += [f"{statistics.fmean(place <= k for place in places):.2f}" for k in (1, 10)]
    return _markdown(rows)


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
