"""Runs the float model on the test data and the built-in test text, once for a whole sweep."""

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.base.settings import Runtime
from stages.core.data import examples, tokenization
from stages.core.model import loading
from stages.core.runner import gpus
from stages.core.scoring import kinds, original

PARAMS = "runtime.device chat"


def main() -> None:
    p = params.load()
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    tokenizer = tokenization.load_tokenizer(checkpoint, p.chat)
    window = artifacts.read_manifest(paths.TOKENS)["window"]
    context = loading.context_length(loading.load_config(checkpoint))
    kinds.write(paths.KINDS, paths.TEST_TEXTS, tokenizer, window, context)
    folders = {"test": paths.TOKENS, kinds.PART: paths.KINDS}
    parts = {part: examples.read(folder, part) for part, folder in folders.items()}
    where = gpus.placement(Runtime(device=p.runtime.device))
    original.write(paths.ORIGINAL_EVALUATION, parts, where.device)


if __name__ == "__main__":
    running.run(main, "Lower data.seqlen.")
