"""Puts together what the rounding calibrates on: the user's data first, then the built-in mix."""

import functools
from itertools import islice

from stages.core import params, paths, running
from stages.core.data import builtin_texts, examples, served, sizes, tokenization
from stages.core.model import generation, loading, original_model
from stages.core.pipeline import artifacts, gpus

PARAMS = (
    "seed runtime compress.is_plain data.seqlen data.mix data.is_shipped_self data.batch_size "
    "compress.calibration_samples keeps_whole_mix"
)


def main() -> None:
    p = params.load()
    model, asked = served.read(paths.PREFLIGHT, paths.MODEL_PIN), p.compress.calibration_samples
    config, train = loading.load_config(model.checkpoint), examples.read(paths.TOKENS, "train")
    suited = sizes.of(config, p.data.seqlen, asked)
    share = sizes.mix_share(p.data.mix, p.data.is_shipped_self)
    most = None if asked == "auto" else round((1 - share) * asked)
    from_source = list(builtin_texts.up_to(islice(train, most), (1 - share) * suited.calibration))
    own_tokens = sum(len(example.tokens) for example in from_source)
    tokenizer = model.tokenizer()

    @functools.cache
    def writer() -> generation.LanguageModel:  # The written texts are enough for a small one.
        return original_model.load(
            model.checkpoint, gpus.placement(p.runtime), model.generation, sampled=True
        )

    def continued(
        openings: list[builtin_texts.Tokens], round_number: int
    ) -> list[builtin_texts.Tokens]:
        seed = p.seed + round_number
        rests = generation.sample_tokens(
            writer(),
            tokenizer,
            openings,
            suited.window,
            p.data.batch_size,
            builtin_texts.TEMPERATURE,
            seed,
        )
        return [opening + rest for opening, rest in zip(openings, rests, strict=True)]

    mixed = []
    if share:
        texts, start = (
            builtin_texts.read(paths.ROOT / paths.CALIBRATION_TEXTS, tokenizer),
            tokenization.bos_prefix(tokenizer),
        )
        more = None if p.compress.is_plain else continued  # Plain rounding would not read it.
        wanted = sizes.mix_tokens(suited.calibration, own_tokens, p.keeps_whole_mix)
        mixed = builtin_texts.draw_mix(texts, wanted, suited.window, start, more)
    counts = examples.write(paths.CALIBRATION, {"calibration": from_source + mixed})["calibration"]
    artifacts.write_manifest(
        paths.CALIBRATION,
        own_sequences=len(from_source),
        own_tokens=own_tokens,
        mix_tokens=counts["tokens"] - own_tokens,
        suited_tokens=sizes.of(config).calibration,
    )
    print(
        f"compress.calibration_samples is {round(counts['tokens'] / suited.window):,}, and "
        f"data.mix {1 - own_tokens / counts['tokens']:.2f}: {counts['tokens']:,} tokens in all, "
        f"with the mix in windows of at most {suited.window:,}"
    )


if __name__ == "__main__":
    running.run(main, "Lower data.batch_size or data.seqlen.")
