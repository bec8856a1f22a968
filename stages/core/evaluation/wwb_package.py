"""Everything that is asked of the `whowhatbench` package, which users install themselves."""

import importlib.util
from pathlib import Path
from typing import Any

from stages.core.errors import UserError, first_line

_ADVICE = (
    "It is not on PyPI: install it from its source as https://github.com/openvinotoolkit/"
    "openvino.genai/tree/master/tools/who_what_benchmark describes (docs/evaluation.md has notes), "
    "or set wwb.engine to builtin, which computes the same scores."
)
_MEASURES = ("similarity", "FDT", "SDT", "FDT norm", "SDT norm")


def require() -> None:
    """Refuses to go on if the package is not installed."""
    if importlib.util.find_spec("whowhatbench") is None:
        raise UserError(f"wwb.engine is whowhatbench, but that package is not installed. {_ADVICE}")


def answer(model: Any, tokenizer: Any, prompts: list[str], max_new_tokens: int) -> list[str]:
    """Returns the model's answers as the package generates them."""
    _without_stop_strings(model)
    evaluator = _evaluator(tokenizer, prompts, max_new_tokens, base_model=model, metrics=())
    return list(evaluator.gt_data["answers"])


def score(
    model: Any,
    tokenizer: Any,
    prompts: list[str],
    max_new_tokens: int,
    references_file: Path,
    encoder_folder: Path,
) -> tuple[list[str], dict[str, list[float]]]:
    """Returns the model's answers, and their scores against the references."""
    _without_stop_strings(model)
    evaluator = _evaluator(
        tokenizer,
        prompts,
        max_new_tokens,
        gt_data=str(references_file),
        metrics=("similarity", "divergency"),
        similarity_model_id=str(encoder_folder),
    )
    table, _ = evaluator.score(model)
    scores = {measure: [float(value) for value in table[measure]] for measure in _MEASURES}
    return list(evaluator.predictions["answers"]), scores


def _without_stop_strings(model: Any) -> None:
    """The package gives `generate` no tokenizer, which those need."""
    if config := getattr(model, "generation_config", None):
        config.stop_strings = None


def _evaluator(tokenizer: Any, prompts: list[str], max_new_tokens: int, **options: Any) -> Any:
    try:
        from whowhatbench import TextEvaluator
    except ImportError as error:
        raise UserError(f"whowhatbench fails to import ({first_line(error)}). {_ADVICE}") from error
    return TextEvaluator(
        tokenizer=tokenizer,
        test_data=prompts,
        max_new_tokens=max_new_tokens,
        use_chat_template=bool(tokenizer.chat_template),
        long_prompt=False,
        **options,
    )
