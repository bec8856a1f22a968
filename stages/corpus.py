"""Deals the sources into train, validation and test rows, or has the model write them."""

from collections import Counter
from functools import partial
from pathlib import Path

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.base.settings import Runtime
from stages.core.data import corpus, prompt_files, sequences, sources, splits, tokenization
from stages.core.data.settings import Chat, Data
from stages.core.errors import UserError
from stages.core.model import generation, generation_config, original_model
from stages.core.runner import gpus

PARAMS = "seed runtime data chat keeps_documents"


def main() -> None:
    p = params.load()
    artifacts.read_manifest(paths.PREFLIGHT)
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    wanted, pinned, shares = (
        p.data.sources(),
        pins.read_all(paths.DATA_PIN),
        splits.shares(p.data),
    )
    names = [p.data.prompts if one.source == "self" else one.source for one in wanted]
    if names != [pin.name for pin in pinned]:
        raise UserError("data.source changed after it was pinned. Run `dvc repro` again.")

    piles = {
        number: splits.SourceSplit(
            one.source, sources.read(pinned[number], one, p.keeps_documents), shares[number]
        )
        for number, one in enumerate(wanted)
        if one.source != "self"
    }
    tokenizer = tokenization.load_tokenizer(checkpoint, p.chat)
    tokenize = partial(sequences.tokenized, tokenizer, p.data.seqlen)
    splits.assign(list(piles.values()), tokenize, p.data, p.seed)
    dropped: Counter[str] = Counter()
    for pile in piles.values():
        dropped += pile.dropped
        for loss in pile.losses():
            print(loss)

    parts = [
        piles[number].parts
        if number in piles
        else _written_by_model(checkpoint, pin, shares[number], p.data, p.chat, p.seed, p.runtime)
        for number, pin in enumerate(pinned)
    ]
    corpus.write(paths.CORPUS, parts, shares, dropped)


def _written_by_model(
    checkpoint: Path,
    source: pins.Pin,
    sizes: dict[str, int],
    data: Data,
    chat: Chat,
    seed: int,
    runtime: Runtime,
) -> dict[str, list[corpus.Row]]:
    tokenizer = tokenization.load_tokenizer(checkpoint, chat)
    prompts = prompt_files.read(pins.fetch(source))
    usable = [
        one for one in prompts if len(tokenization.encode_prompt(tokenizer, one)) < data.seqlen
    ]
    if dropped := len(prompts) - len(usable):
        print(f"{dropped} prompts leave no room for an answer in data.seqlen, and are left out")
    parts = splits.split_prompts(usable, sizes, data.split_seed, seed)
    prose_count = round(data.prose_share * sizes["train"])
    del parts["train"][sizes["train"] - prose_count :]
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
