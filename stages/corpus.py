"""Deals the sources into train, validation and test rows, or has the model write them."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from stages.core import params, paths, running
from stages.core.data import corpus, sequences, served, sizes, tokenization
from stages.core.data.readers import passages, prompt_files, quotas, sources, splits
from stages.core.data.settings import Data, Need, held_out, source_of_test
from stages.core.errors import UserError
from stages.core.model import generation, loading, original_model
from stages.core.pipeline import artifacts, gpus, pins

PARAMS = (
    "seed runtime keeps_documents training_need data.source data.samples data.seqlen "
    "data.test data.validation_samples data.test_samples data.split_seed data.config data.split "
    "data.format data.column data.prompts data.prose_share data.temperature data.batch_size"
)
_NO_LIMIT = 2**31


def main() -> None:
    p = params.load()
    data, need = p.data, p.training_need
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    entries = Data.sources(data)  # `data` holds only the declared parameters, and no method.
    pinned, test = pins.read_all(paths.DATA_PIN), pins.read(paths.TEST_PIN)
    names = [data.prompts if entry.source == "self" else entry.source for entry in entries]
    if names != [pin.name for pin in pinned] or test.name != (data.test or ""):
        raise UserError("data.source or data.test changed after it was pinned. Run `dvc repro`.")
    tokenizer = served.tokenizer()
    size, longest = _sizes(checkpoint, data, need)
    tokens = need.calibrations * size.calibration if need != Need() else math.inf
    reported = prompt_files.read(pins.fetch(pins.read(paths.WWB_PROMPTS_PIN)))
    reserved = {passages.fingerprint(prompt.casefold()) for prompt in reported}

    def is_reserved(prompt: str) -> bool:
        return passages.fingerprint(prompt.casefold()) in reserved

    def tokenize(unit: passages.Unit) -> corpus.Row:
        return sequences.tokenized(tokenizer, longest, unit.row)

    wanted = held_out(data) | {"train": need.sequences} | ({"test": 0} if data.test else {})
    weights = [entry.weight for entry in entries]
    dealt, written = [], []
    for entry, pin, share in zip(entries, pinned, quotas.shares(wanted, weights), strict=True):
        dealt.append(source := splits.SourceSplit(pin.name, (), share, entry.weight / sum(weights)))
        if entry.source == "self":
            written.append((source, pin))
            continue
        most = sum(share.values()) * size.window + need.calibrations * size.calibration
        source.items = sources.read(pin, entry, p.keeps_documents, most * passages.CHARS_PER_TOKEN)
        source.own = sources.held_out(pin, entry, p.keeps_documents)
        if data.test:
            source.own.pop("test", None)
        for part in source.own:
            print(f"{pin.name}: its own {part} split is held out")
    if data.test:
        rows = sources.read(test, source_of_test(data.test, entries), p.keeps_documents)
        dealt.append(splits.SourceSplit(test.name, (), dict.fromkeys(wanted, 0), 0, {"test": rows}))
    read_share = 1 - sum(source.weight for source, _ in written)
    to_read = tokens if tokens == math.inf else tokens * read_share
    # A score on the task counts whole replies, and so needs more of them than a KL does.
    auto = [part for part in quotas.HELD_OUT if getattr(data, f"{part}_samples") == "auto"]
    by_tokens = auto if p.keeps_documents else []
    splits.Dealer(
        tokenize, size.window, data.split_seed, p.seed, to_read, is_reserved, by_tokens, auto
    ).assign(dealt)

    tested = (row for source in dealt if "test" in source.own for row in source.parts["test"])
    reserved |= {
        passages.fingerprint(t.casefold()) for row in tested for t in passages.prompts(row)
    }
    room = size.answer // 2 if data.seqlen == "auto" else 1  # for the answer to a long prompt
    for source, pin in written:
        given = prompt_files.read(pins.fetch(pin))
        prompts = _usable(given, is_reserved, tokenizer, longest - room)
        more = -1 if tokens == math.inf else math.ceil(tokens * source.weight / size.answer)
        share = source.wanted | {"train": source.wanted["train"] + more}
        asked = quotas.split_prompts(
            prompts, share, data.split_seed, p.seed, data.samples != "auto"
        )
        model = original_model.load(checkpoint, gpus.placement(p.runtime))
        texts = _written_by(model, tokenizer, asked, data, size.answer, room, p.seed)
        for part, own in texts.items():
            source.parts[part] = [sequences.tokenized(tokenizer, longest, row) for row in own]
    splits.require_every_part(dealt)
    _write(dealt, tokenization.bos_prefix(tokenizer), size.window, data.samples == "auto")


def _sizes(checkpoint: Path, data: Data, need: Need) -> tuple[sizes.Sizes, int]:
    """Returns the sizes, and the most tokens of a conversation."""
    config = loading.load_config(checkpoint)
    context = artifacts.read_manifest(paths.PREFLIGHT).get("context")
    context = context or loading.context_length(config)
    size = sizes.of(config, data.seqlen, need.calibration_samples)
    if data.seqlen != "auto":
        return replace(size, answer=data.seqlen), data.seqlen
    longest = context or _NO_LIMIT
    size = replace(size, window=min(size.window, longest), answer=min(size.answer, longest))
    whole = f"whole up to {context:,}" if context else "whole"
    print(
        f"data.seqlen: auto is {size.window:,} tokens for text and {size.answer:,} for self, "
        f"and conversations are {whole}"
    )
    return size, longest


def _write(dealt: list[splits.SourceSplit], start: list[int], window: int, is_auto: bool) -> None:
    """Stores the rows, with the number of sequences that each part is to take of them."""

    def count(source: splits.SourceSplit, part: str) -> int:
        found = sum(1 for _ in sequences.packed(source.parts[part], window, start))
        is_whole = is_auto if part == "train" else part == "test" and part in source.own
        return found if is_whole or part in source.uncut else min(found, source.wanted[part])

    shares = [{part: count(source, part) for part in quotas.PARTS} for source in dealt]
    dropped: Counter[str] = Counter()
    for source in dealt:
        dropped += source.dropped
        for loss in source.losses():
            print(loss)
    for part in quotas.HELD_OUT:
        print(f"data.{part}_samples is {sum(share[part] for share in shares):,}")
    if is_auto:
        tokens = sum(len(row["tokens"]) for source in dealt for row in source.parts["train"])
        total = sum(share["train"] for share in shares)
        print(f"data.samples: auto is {total:,} sequences, with {tokens:,} tokens")
    corpus.write(paths.CORPUS, [source.parts for source in dealt], shares, dropped, window)


def _usable(
    prompts: list[str],
    is_reserved: Callable[[str], bool],
    tokenizer: PreTrainedTokenizerBase,
    longest: int,
) -> list[str]:
    own = [prompt for prompt in prompts if not is_reserved(prompt)]
    if dropped := len(prompts) - len(own):
        print(f"{dropped} prompts are also in wwb.prompts or the test part, and are left out")
    short = [text for text in own if len(tokenization.encode_prompt(tokenizer, text)) <= longest]
    if dropped := len(own) - len(short):
        print(f"{dropped} prompts leave no room for an answer in data.seqlen, and are left out")
    return short


def _written_by(
    model: generation.LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    parts: dict[str, list[str]],
    data: Data,
    seqlen: int,
    room: int,
    seed: int,
) -> dict[str, list[corpus.Row]]:
    prose_count = round(data.prose_share * len(parts["train"]))
    del parts["train"][len(parts["train"]) - prose_count :]
    written = {}
    for part, asked in parts.items():
        part_seed = seed if part == "train" else data.split_seed
        completions = generation.sample(
            model, tokenizer, asked, seqlen, data.batch_size, data.temperature, part_seed, room
        )
        pairs = zip(asked, completions, strict=True)
        written[part] = [{"prompt": prompt, "completion": text} for prompt, text in pairs]
    prose = generation.write_prose(
        model, tokenizer, prose_count, seqlen, data.batch_size, data.temperature, seed
    )
    kinds = [written["train"], [{"prose": text} for text in prose]]
    written["train"] = list(corpus.blend([(kind, len(kind)) for kind in kinds]))
    return written


if __name__ == "__main__":
    running.run(main, "Lower data.batch_size or data.seqlen.")
