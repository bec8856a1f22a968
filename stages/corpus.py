"""Deals the source's text into train, validation and test rows, or has the model write them."""

from pathlib import Path

from stages.core import (
    artifacts,
    encoding,
    errors,
    generation,
    models,
    params,
    paths,
    pins,
    readers,
    rows,
    splitting,
)
from stages.core.schema import Data, Runtime


def main() -> None:
    p = params.load()
    artifacts.read_manifest(paths.PREFLIGHT)
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    source = pins.read(paths.DATA_PIN)
    if p.data.source == "self":
        parts = _written_by_model(checkpoint, source, p.data, p.seed, p.runtime)
    else:
        parts = _read_from_source(checkpoint, source, p.data, p.seed)
    rows.write(paths.CORPUS, parts, splitting.sizes(p.data))


def _read_from_source(
    checkpoint: Path, source: pins.Pin, data: Data, seed: int
) -> dict[str, list[rows.Row]]:
    tokenizer = encoding.load_tokenizer(checkpoint)
    if source.kind == "hub":
        lines = readers.hub_lines(source.name, source.version, data.config, data.split, data.column)
    else:
        lines = readers.text_lines(pins.fetch(source))
    parts = splitting.split_text(
        lines, lambda text: len(encoding.encode_text(tokenizer, text)), data, seed
    )
    return {part: [{"text": text} for text in passages] for part, passages in parts.items()}


def _written_by_model(
    checkpoint: Path, source: pins.Pin, data: Data, seed: int, runtime: Runtime
) -> dict[str, list[rows.Row]]:
    tokenizer = encoding.load_tokenizer(checkpoint)
    prompts = readers.prompts(pins.fetch(source))
    usable = [one for one in prompts if len(encoding.encode_prompt(tokenizer, one)) < data.seqlen]
    if dropped := len(prompts) - len(usable):
        print(f"{dropped} prompts leave no room for an answer in data.seqlen, and are left out")
    parts = splitting.split_prompts(usable, data, seed)
    prose_count = round(data.prose_share * data.samples)
    del parts["train"][data.samples - prose_count :]
    model = models.load(checkpoint, models.placement(runtime))
    written = {}
    for part, asked in parts.items():
        part_seed = seed if part == "train" else data.split_seed
        completions = generation.sample(
            model, tokenizer, asked, data.seqlen, data.batch_size, data.temperature, part_seed
        )
        pairs = zip(asked, completions, strict=True)
        written[part] = [{"prompt": prompt, "completion": text} for prompt, text in pairs]
    prose = generation.write_prose(
        model, tokenizer, prose_count, data.seqlen, data.batch_size, data.temperature, seed
    )
    written["train"] = splitting.blend(written["train"], [{"prose": text} for text in prose])
    return written


if __name__ == "__main__":
    errors.run(main)
