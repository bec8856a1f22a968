"""Batched generation, with a torch model or an OpenVINO one."""

import random
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import LogitsProcessorList, PreTrainedTokenizerBase

from stages.core.base.errors import UserError
from stages.core.data import tokenization
from stages.core.model import attention, loading

LanguageModel = Any  # a Transformers model, or optimum's wrapper with the same `generate`
_TOP_K = 50


def answer(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[str],
    max_new_tokens: int,
    batch_size: int,
) -> list[str]:
    """Returns greedy answers, the same as those generated one at a time."""
    encoded = [tokenization.encode_prompt(tokenizer, prompt) for prompt in prompts]
    longest, context = max(map(len, encoded)), loading.context_length(model.config)
    if context and longest + max_new_tokens > context:
        raise UserError(
            f"the longest prompt has {longest} tokens, and with {max_new_tokens} new ones exceeds "
            f"the model's context of {context}. Shorten it, or lower max_new_tokens."
        )
    answers = _generate(model, tokenizer, encoded, batch_size, max_new_tokens=max_new_tokens)
    return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in answers]


def sample(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[str],
    seqlen: int,
    batch_size: int,
    temperature: float,
    seed: int,
) -> list[str]:
    """Returns sampled completions that fit `seqlen` with their prompts. One that ends keeps EOS."""
    torch.manual_seed(seed)
    encoded = [tokenization.encode_prompt(tokenizer, prompt) for prompt in prompts]
    completions = _generate(
        model,
        tokenizer,
        encoded,
        batch_size,
        logits_processor=LogitsProcessorList([partial(_draw, temperature)]),
        max_length=seqlen,
        max_new_tokens=None,
    )
    return [tokenizer.decode(tokens, clean_up_tokenization_spaces=False) for tokens in completions]


def write_prose(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    count: int,
    seqlen: int,
    batch_size: int,
    temperature: float,
    seed: int,
) -> list[str]:
    """Returns `count` texts of `seqlen` tokens outside any chat, each grown from one random word.

    The method is that of Liu et al., arXiv 2305.17888.
    """
    special = sorted({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder})
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    ordinary = set(range(len(pieces))).difference(special)
    words = sorted(t for t in ordinary if pieces[t].strip().istitle()) or sorted(ordinary)
    firsts = random.Random(seed).choices(words, k=count)
    torch.manual_seed(seed)
    rests = _generate(
        model,
        tokenizer,
        [[*tokenization.bos_prefix(tokenizer), first] for first in firsts],
        batch_size,
        logits_processor=LogitsProcessorList([partial(_draw, temperature)]),
        suppress_tokens=special,
        max_length=seqlen,
        max_new_tokens=None,
    )
    return [
        tokenizer.decode([first, *rest], clean_up_tokenization_spaces=False).lstrip()
        for first, rest in zip(firsts, rests, strict=True)
    ]


def _draw(temperature: float, tokens: Tensor, logits: Tensor) -> Tensor:
    """Sample among the likeliest tokens, and leave greedy search no other choice.

    Transformers' own sampler draws a random number for every token of the vocabulary.
    """
    top = logits.topk(min(_TOP_K, logits.shape[-1]))
    drawn = top.indices.gather(1, (top.values / temperature).softmax(-1).multinomial(1))
    return logits.fill_(-torch.inf).scatter_(1, drawn, 0.0)


@torch.no_grad()
def _generate(
    model: LanguageModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[list[int]],
    batch_size: int,
    **options: Any,
) -> list[list[int]]:
    eos = model.generation_config.eos_token_id
    eos = tokenizer.eos_token_id if eos is None else eos
    stops = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    results: dict[int, list[int]] = {}
    with (
        attention.grouped_decoding(model),
        tqdm(total=len(prompts), desc="generating", unit="prompt") as progress,
    ):
        for start in range(0, len(order), batch_size):
            indices = order[start : start + batch_size]
            rows = [prompts[index] for index in indices]
            width = len(rows[-1])
            # A row is padded with its own first token: no pad token is needed,
            # and a repetition penalty sees no token that the prompt lacks.
            tokens = [row[:1] * (width - len(row)) + row for row in rows]
            mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
            output = model.generate(
                input_ids=torch.tensor(tokens, device=model.device),
                attention_mask=torch.tensor(mask, device=model.device),
                eos_token_id=stops or None,
                pad_token_id=stops[0] if stops else 0,
                do_sample=False,
                num_beams=1,
                use_cache=True,
                **options,
            )
            for index, new in zip(indices, output[:, width:].tolist(), strict=True):
                end = next((i + 1 for i, token in enumerate(new) if token in stops), len(new))
                results[index] = new[:end]
            progress.update(len(indices))
    return [results[index] for index in range(len(prompts))]
