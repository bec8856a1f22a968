"""Records the float model's greedy answers to the evaluation prompts."""

from stages.core import params, paths, running
from stages.core.base import artifacts, pins
from stages.core.data import tokenization
from stages.core.model import generation, generation_config, original_model
from stages.core.reading import prompt_files
from stages.core.runner import gpus
from stages.core.scoring import answers, wwb_package

PARAMS = "runtime chat wwb"


def main() -> None:
    p = params.load()
    artifacts.read_manifest(paths.PREFLIGHT)
    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    prompts = prompt_files.read(pins.fetch(pins.read(paths.WWB_PROMPTS_PIN)), p.wwb.samples)
    if len(prompts) < p.wwb.samples:
        print(f"wwb.samples is {p.wwb.samples}, and wwb.prompts has {len(prompts)}: using them all")
    tokenizer = tokenization.load_tokenizer(checkpoint, p.chat)
    settings = generation_config.recorded(paths.PREFLIGHT, checkpoint, tokenizer)
    model = original_model.load(checkpoint, gpus.placement(p.runtime), settings)
    if p.wwb.engine == "whowhatbench":
        given = wwb_package.answer(model, tokenizer, prompts, p.wwb.max_new_tokens)
    else:
        given = generation.answer(model, tokenizer, prompts, p.wwb.max_new_tokens, p.wwb.batch_size)
    answers.write(paths.REFERENCES / answers.FILE, answers.Answers(prompts, given))
    artifacts.write_manifest(paths.REFERENCES, prompts=len(prompts))


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size or wwb.max_new_tokens.")
