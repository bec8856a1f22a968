"""Opens an export in OpenVINO GenAI, as a user would, and holds what it does against torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai
import torch
from openvino._offline_transformations import paged_attention_transformation
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from stages.core.data import served_template
from stages.core.data.settings import Chat
from stages.core.errors import UserError
from stages.core.formats.openvino import genai_template, ir, runtime
from stages.core.model import generation_config

_NEW_TOKENS = 8
_TIE = 0.05  # of the logits' standard deviation: a token this close to the best is as good
# A wrong state that GenAI recalls from an earlier request shows best after a few tokens.
_SHORT_PROMPTS = ("Why is it", "1, 2, 3,", "Once upon a")
_ADVICE = "Install the packages in requirements.txt, or choose another model."


class _Tokens(openvino_genai.StreamerBase):  # type: ignore[misc]
    """Collects an answer's tokens, which a pipeline that is given text does not return."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[int] = []

    def write(self, token: int | list[int]) -> Any:
        self.found += token if isinstance(token, list) else [token]
        return openvino_genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


def check(
    folder: Path, checkpoint: Path, chat: Chat, logits: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """Refuses an export with other tokens, answers or stops than torch's. Returns notes on it.

    `logits` runs the same weights in torch, from [1, length] to [length, vocabulary]. If only
    GenAI's paged attention answers wrongly, the export is changed so that GenAI does without it.
    """
    tokenizer = served_template.today(checkpoint, chat)
    stops = {
        token
        for settings in (generation_config.read(checkpoint), generation_config.read(folder))
        for token in generation_config.stop_tokens(
            generation_config.with_stops(settings, tokenizer, learns=False).get("eos_token_id")
        )
    }

    def wrong_answer(**properties: str) -> str | None:
        for prompt, answer in _answers(folder, tokenizer, stops, properties):
            expected = logits(torch.tensor([prompt + answer[:-1]]))[len(prompt) - 1 :]
            gaps = expected.amax(1) - expected[range(len(answer)), answer]
            if not (gaps <= _TIE * expected.std(1)).all():
                return repr(tokenizer.decode(answer))
        return None

    if (wrong := wrong_answer()) and not wrong_answer(ATTENTION_BACKEND="SDPA"):
        ir.forbid_paging(folder)
        wrong = wrong_answer()
    if wrong:
        raise UserError(
            f"in OpenVINO GenAI, {folder} answers {wrong}, "
            f"which is not the greedy answer of the same weights in torch. {_ADVICE}"
        )
    if _takes_paged_attention(folder):
        return {}
    print(
        f"note: {folder} opens in GenAI, but not in ContinuousBatchingPipeline or a server that "
        "uses it, since GenAI's paged attention cannot run this architecture correctly"
    )
    return {"continuous_batching": False}


def _answers(
    folder: Path, tokenizer: PreTrainedTokenizerBase, stops: set[int], properties: dict[str, str]
) -> list[tuple[list[int], list[int]]]:
    """Returns the tokens of prompts and of their greedy answers, once all else is seen to work.

    Besides one chat, these are the answers that changed after a one-token answer to their prompt.
    """

    def ask(text: str, length: int = _NEW_TOKENS, as_chat: bool = False) -> list[int]:
        greedy = openvino_genai.GenerationConfig(
            max_new_tokens=length, ignore_eos=True, apply_chat_template=as_chat
        )
        pipeline.generate(text, generation_config=greedy, streamer=(answer := _Tokens()))
        return answer.found

    image = openvino.Tensor(np.full((1, 64, 64, 3), 128, np.uint8))
    try:
        pipeline = runtime.in_genai(folder, **runtime.exact_properties(), **properties)
        prompt = genai_template.require_same_tokens(pipeline.get_tokenizer(), tokenizer)
        served_stops = set(pipeline.get_generation_config().stop_token_ids)
        answers = [(prompt, ask(served_template.PROMPT, as_chat=True))]
        for text in _SHORT_PROMPTS:
            before, _, after = ask(text), ask(text, 1), ask(text)
            answers += [(tokenizer.encode(text), after)] * (after != before)
        # This is the card's snippet, with the model's own settings.
        seen = {"images": [image]} if ir.is_multimodal(folder) else {}
        pipeline.generate(served_template.PROMPT, **seen, max_new_tokens=1, min_new_tokens=0)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[-300:]
        raise UserError(f"OpenVINO GenAI cannot run {folder} ({cause}). {_ADVICE}") from error
    if stops and served_stops != stops:
        raise UserError(
            f"in OpenVINO GenAI, {folder} stops at the tokens {sorted(served_stops)}, "
            f"and should at {sorted(stops)}. Run `dvc repro --force prepare`."
        )
    return answers


def _takes_paged_attention(folder: Path) -> bool:
    try:
        paged_attention_transformation(graph := ir.read(folder))
        graph.validate_nodes_and_infer_types()
    except RuntimeError:
        return False
    return True
