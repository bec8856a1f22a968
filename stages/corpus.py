"""Deals the sources into train, validation and test rows, or has the model write them."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.base.settings import Runtime
from stages.core.data import corpus, sequences, tokenization
from stages.core.data.rendering import UnusableError
from stages.core.data.settings import Data
from stages.core.errors import UserError
from stages.core.model import generation, generation_config, original_model
from stages.core.reading import passages, prompt_files, sources, splits
from stages.core.runner import gpus

PARAMS = "seed runtime data chat keeps_documents"


def main() -> None:
    p = params.load()
    artifacts.read_manifest(paths.PREFLIGHT)
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    entries, pinned = p.data.sources(), pins.read_all(paths.DATA_PIN)
    names = [p.data.prompts if entry.source == "self" else entry.source for entry in entries]
    if names != [pin.name for pin in pinned]:
        raise UserError("data.source changed after it was pinned. Run `dvc repro` again.")
    tokenizer = tokenization.load_tokenizer(checkpoint, p.chat)
    reported = prompt_files.read(pins.fetch(pins.read(paths.WWB_PROMPTS_PIN)))
    reserved = {passages.fingerprint(prompt.casefold()) for prompt in reported}

    def is_reserved(prompt: str) -> bool:
        return passages.fingerprint(prompt.casefold()) in reserved

    def tokenize(unit: passages.Unit) -> corpus.Row:
        if any(map(is_reserved, unit.prompts())):
            raise UnusableError("they hold one of wwb.prompts")
        return sequences.tokenized(tokenizer, p.data.seqlen, unit.row)

    shares, read = splits.shares(p.data), {}
    for number, (entry, pin, share) in enumerate(zip(entries, pinned, shares, strict=True)):
        if entry.source != "self":
            chars = sum(share.values()) * p.data.seqlen * passages.CHARS_PER_TOKEN
            items = sources.read(pin, entry, p.keeps_documents, chars)
            read[number] = splits.SourceSplit(entry.source, items, share)
    splits.assign(list(read.values()), tokenize, p.data, p.seed)
    dropped: Counter[str] = Counter()
    for source in read.values():
        dropped += source.dropped
        for loss in source.losses():
            print(loss)

    def written(pin: pins.Pin, share: dict[str, int]) -> dict[str, list[corpus.Row]]:
        prompts = _usable(prompt_files.read(pins.fetch(pin)), is_reserved, tokenizer, p.data.seqlen)
        parts = splits.split_prompts(prompts, share, p.data.split_seed, p.seed)
        return _written_by_model(checkpoint, tokenizer, parts, p.data, p.seed, p.runtime)

    parts = [
        read[number].parts if number in read else written(pin, shares[number])
        for number, pin in enumerate(pinned)
    ]
    corpus.write(paths.CORPUS, parts, shares, dropped)


def _usable(
    prompts: list[str],
    is_reserved: Callable[[str], bool],
    tokenizer: PreTrainedTokenizerBase,
    seqlen: int,
) -> list[str]:
    own = [prompt for prompt in prompts if not is_reserved(prompt)]
    if dropped := len(prompts) - len(own):
        print(f"{dropped} prompts are also in wwb.prompts, and are left out")
    short = [text for text in own if len(tokenization.encode_prompt(tokenizer, text)) < seqlen]
    if dropped := len(own) - len(short):
        print(f"{dropped} prompts leave no room for an answer in data.seqlen, and are left out")
    return short


def _written_by_model(
    checkpoint: Path,
    tokenizer: PreTrainedTokenizerBase,
    parts: dict[str, list[str]],
    data: Data,
    seed: int,
    runtime: Runtime,
) -> dict[str, list[corpus.Row]]:
    prose_count = round(data.prose_share * len(parts["train"]))
    del parts["train"][len(parts["train"]) - prose_count :]
    settings = generation_config.recorded(paths.PREFLIGHT, checkpoint, tokenizer)
    model = original_model.load(checkpoint, gpus.placement(runtime), settings)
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
    kinds = [written["train"], [{"prose": text} for text in prose]]
    written["train"] = list(corpus.blend([(kind, len(kind)) for kind in kinds]))
    tokenize = partial(sequences.tokenized, tokenizer, data.seqlen)
    return {part: list(map(tokenize, rows)) for part, rows in written.items()}


if __name__ == "__main__":
    running.run(main, "Lower data.batch_size or data.seqlen.")
