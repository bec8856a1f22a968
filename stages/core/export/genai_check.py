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

from stages.core.base.errors import UserError, UserText
from stages.core.data.settings import Chat
from stages.core.export import genai_template, openvino_graph, openvino_runtime
from stages.core.model import generation_config

_NEW_TOKENS = 8
_TIE = 0.05  # of the logits' standard deviation: a token this close to the best is as good
_ADVICE: UserText = "Install the packages in requirements.txt, or choose another model."


def check(
    folder: Path, checkpoint: Path, chat: Chat, logits: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """Refuses an export with other tokens, answers or stops than torch's. Returns notes on it.

    `logits` runs the same weights in torch, from [1, length] to [length, vocabulary].
    """
    tokenizer = genai_template.today(checkpoint, chat)
    try:
        pipeline = openvino_genai.LLMPipeline(folder, "CPU", **openvino_runtime.exact_properties())
        prompt = genai_template.require_same_tokens(pipeline.get_tokenizer(), tokenizer)
        own = pipeline.get_generation_config()
        pipeline.generate(genai_template.PROMPT, max_new_tokens=1, min_new_tokens=0)
        greedy = openvino_genai.GenerationConfig(max_new_tokens=_NEW_TOKENS, ignore_eos=True)
        answer = pipeline.generate(openvino.Tensor(np.array([prompt])), greedy).tokens[0]
    except RuntimeError as error:
        cause = " ".join(str(error).split())[-300:]
        raise UserError(f"OpenVINO GenAI cannot run {folder} ({cause}). {_ADVICE}") from error
    del pipeline

    original = generation_config.with_stops(generation_config.read(checkpoint), tokenizer, False)
    written = generation_config.read(folder)
    wanted = {
        t
        for one in (original, written)
        for t in generation_config.stop_tokens(one.get("eos_token_id"))
    }
    if wanted and set(own.stop_token_ids) != wanted:
        raise UserError(
            f"in OpenVINO GenAI, {folder} stops at the tokens {sorted(own.stop_token_ids)}, "
            f"and should at {sorted(wanted)}. Run `dvc repro --force export_original`."
        )
    expected = logits(torch.tensor([prompt + answer[:-1]]))[len(prompt) - 1 :]
    gaps = expected.amax(1) - expected[range(len(answer)), answer]
    if not (gaps <= _TIE * expected.std(1)).all():
        raise UserError(
            f"in OpenVINO GenAI, {folder} answers {tokenizer.decode(answer)!r}, "
            f"which is not the greedy answer of the same weights in torch. {_ADVICE}"
        )
    if _takes_paged_attention(folder):
        return {}
    print(
        f"note: {folder} opens in LLMPipeline, but not in ContinuousBatchingPipeline or a server "
        "that uses it, since this architecture's attention cannot be paged"
    )
    return {"continuous_batching": False}


def _takes_paged_attention(folder: Path) -> bool:
    try:
        paged_attention_transformation(openvino_graph.read(folder))
    except RuntimeError:
        return False
    return True
