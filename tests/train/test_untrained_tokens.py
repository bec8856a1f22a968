"""A base model whose token for the end of a turn has the same row as its reserved tokens."""

import peft
import pytest
import tiny
import torch
from runs import BEFORE

from stages.core import paths
from stages.core.model import devices, forward, loading, streaming, tuned_float
from stages.core.quant import migration
from stages.core.train import float_tuning

END, RESERVED = 1, list(range(tiny.VOCABULARY - 8, tiny.VOCABULARY))
TO_TUNING = BEFORE[: BEFORE.index("tune_float") + 1]


def untrained(noise=0.0, **overrides):
    model = tiny.model(**overrides)
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        table[[END, *RESERVED]] = table[-1] + noise * torch.randn(9, table.shape[1])
    return model


def prepare(project, model):
    model.save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    chats = [[chat[0], {"role": "assistant", "content": "Yes"}] for chat in tiny.conversations(24)]
    tiny.write_jsonl("chats.jsonl", [{"messages": chat} for chat in chats])
    project.set({"model": "base", "data.source": "chats.jsonl", "data.seqlen": 192})
    project.set({"finetune.objective": "sft", "finetune.epochs": 8, "lr": 1e-2})
    return chats


def test_only_used_marks_with_a_twin_are_found():
    train = tiny.random_examples([8])
    train.tokens[:2] = 0, END
    marks = [0, END, *RESERVED]
    assert float_tuning.untrained_tokens(untrained(noise=1e-3), train, marks) == [END]
    assert (
        float_tuning.untrained_tokens(untrained(noise=1e-2), train, marks) == []
    )  # as after chat tuning


@pytest.mark.parametrize("tied", [True, False])
def test_a_tuned_answer_stops(project, tied):
    chats = prepare(project, untrained(tie_word_embeddings=tied))
    project.run(*TO_TUNING)
    text = tiny.tokenizer().apply_chat_template(chats[0], tokenize=False).removesuffix("</s>\n")
    tokens = torch.tensor([tiny.tokenizer().encode(text)])
    model = loading.load_mapped(project.folder / "base")
    tuned = tuned_float.replacements(paths.ADAPTER, model, devices.CPU.device)
    logits = streaming.stream(model, tuned)(tokens).logits
    assert logits[0, -1].argmax() == END and logits[0, -1, END] > logits[0, -1, RESERVED].max() + 1
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == tied
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter")
    assert forward.relative_error(loaded(tokens).logits, logits) < 1e-4

    project.run(*BEFORE[len(TO_TUNING) :])
    rounded = migration.read(project.folder / "base", paths.COMPRESSED / "openvino")
    head = rounded.tensors["model.embed_tokens.weight" if tied else "lm_head.weight"].dequantize()
    assert forward.relative_error(head[END], model.get_output_embeddings().weight[END]) < 0.02


def test_tuning_that_cannot_reach_the_row_is_refused(project):
    prepare(project, untrained())
    project.set({"finetune.absorb": "quantizer"})
    with pytest.raises(SystemExit, match=r"never learnt </s>.*finetune.absorb to reround"):
        project.run(*TO_TUNING)
