"""Splits the sources into train, validation and test rows, or has the model write them."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from stages.core.data import corpus, sequences, sizes, tokenization
from stages.core.data.readers import passages, prompt_files, quotas, sources, splits
from stages.core.data.served import Served
from stages.core.data.settings import Data, Need, held_out, source_of_test
from stages.core.errors import UserError
from stages.core.model import generation, loading
from stages.core.pipeline import pins

_NO_LIMIT = 2**31


@dataclass(frozen=True)
class Recipe:
    """The parameters that decide the rows, and the pinned files that they name."""

    data: Data
    need: Need
    keeps_documents: bool
    seed: int
    pinned: list[pins.Pin]  # of each source
    test: pins.Pin
    reported: pins.Pin  # the prompts behind the reported similarity, which no part may have


def write(
    folder: Path, recipe: Recipe, served: Served, writer: Callable[[], generation.LanguageModel]
) -> None:
    """Stores the corpus. `writer` gives the model, for a source that it writes itself."""
    data, need, pinned, test = recipe.data, recipe.need, recipe.pinned, recipe.test
    entries = Data.sources(data)  # `data` holds only the declared parameters, and no method.
    names = [data.prompts if entry.source == "self" else entry.source for entry in entries]
    if names != [pin.name for pin in pinned] or test.name != (data.test or ""):
        raise UserError("data.source or data.test changed after it was pinned. Run `dvc repro`.")
    tokenizer = served.tokenizer()
    size, longest = _sizes(served, data, need)
    tokens = need.calibrations * size.calibration if need != Need() else math.inf
    reported = prompt_files.read(pins.fetch(recipe.reported))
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
        source.items = sources.read(
            pin, entry, recipe.keeps_documents, most * passages.CHARS_PER_TOKEN
        )
        source.held_out = sources.held_out(pin, entry, recipe.keeps_documents)
        if data.test:
            source.held_out.pop("test", None)
        for part in source.held_out:
            print(f"{pin.name}: its own {part} split is held out")
    if data.test:
        rows = sources.read(test, source_of_test(data.test, entries), recipe.keeps_documents)
        dealt.append(splits.SourceSplit(test.name, (), dict.fromkeys(wanted, 0), 0, {"test": rows}))
    read_share = 1 - sum(source.weight for source, _ in written)
    to_read = tokens if tokens == math.inf else tokens * read_share
    # A score on the task counts whole replies, and so needs more of them than a KL does.
    auto = [part for part in quotas.HELD_OUT if getattr(data, f"{part}_samples") == "auto"]
    by_tokens = auto if recipe.keeps_documents else []
    splits.Dealer(
        tokenize, size.window, data.split_seed, recipe.seed, to_read, is_reserved, by_tokens, auto
    ).assign(dealt)

    tested = (row for source in dealt if "test" in source.held_out for row in source.parts["test"])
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
            prompts, share, data.split_seed, recipe.seed, data.samples != "auto"
        )
        texts = _written_by(writer(), tokenizer, asked, data, size.answer, room, recipe.seed)
        for part, answers in texts.items():
            source.parts[part] = [sequences.tokenized(tokenizer, longest, row) for row in answers]
    splits.require_every_part(dealt)
    _store(folder, dealt, tokenization.bos_prefix(tokenizer), size.window, data.samples == "auto")


def _sizes(served: Served, data: Data, need: Need) -> tuple[sizes.Sizes, int]:
    """Returns the sizes, and the most tokens of a conversation."""
    config, context = loading.load_config(served.checkpoint), served.context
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


def _store(
    folder: Path, dealt: list[splits.SourceSplit], start: list[int], window: int, is_auto: bool
) -> None:
    """Stores the rows, with the number of sequences that each part is to take of them."""

    def count(source: splits.SourceSplit, part: str) -> int:
        packed = sum(1 for _ in sequences.packed(source.parts[part], window, start))
        is_whole = is_auto if part == "train" else part == "test" and part in source.held_out
        return packed if is_whole or part in source.uncut else min(packed, source.wanted[part])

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
    corpus.write(folder, [source.parts for source in dealt], shares, dropped, window)


def _usable(
    prompts: list[str],
    is_reserved: Callable[[str], bool],
    tokenizer: PreTrainedTokenizerBase,
    longest: int,
) -> list[str]:
    free = [prompt for prompt in prompts if not is_reserved(prompt)]
    if dropped := len(prompts) - len(free):
        print(f"{dropped} prompts are also in wwb.prompts or the test part, and are left out")
    short = [text for text in free if len(tokenization.encode_prompt(tokenizer, text)) <= longest]
    if dropped := len(free) - len(short):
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
    rows = {
        part: generation.sampled_rows(
            [tokenization.encode_prompt(tokenizer, prompt) for prompt in asked],
            seqlen,
            data.temperature,
            seed if part == "train" else data.split_seed,
            room,
        )
        for part, asked in parts.items()
    }
    rows["prose"] = generation.prose_rows(tokenizer, prose_count, seqlen, data.temperature, seed)
    texts: dict[str, list[str]] = {}
    # In bf16 an answer depends on the rows beside it, so held-out rows meet no training row.
    for together in (quotas.HELD_OUT, ("train", "prose")):
        queue = list(chain.from_iterable(rows[part] for part in together))
        tokens = generation.generate(model, tokenizer, queue, data.batch_size)
        made = iter(generation.texts(tokenizer, queue, tokens))
        texts |= {part: list(islice(made, len(rows[part]))) for part in together}
    written: dict[str, list[corpus.Row]] = {
        part: [{"prompt": p, "completion": c} for p, c in zip(asked, texts[part], strict=True)]
        for part, asked in parts.items()
    }
    kinds = [written["train"], [{"prose": text} for text in texts["prose"]]]
    written["train"] = list(corpus.blend([(kind, len(kind)) for kind in kinds]))
    return written
