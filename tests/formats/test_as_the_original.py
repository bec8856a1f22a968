"""An export generates as the original does, and says what it is without giving paths away."""

import csv
import datetime
import json
import shutil
from pathlib import Path

import openvino_genai
import pytest
import sentencepiece
import tiny
from codes import as_served
from runs import BEFORE, STAGES

from stages.core.data import tokenization
from stages.core.data.settings import Chat
from stages.core.errors import UserError
from stages.core.formats.openvino import genai_check, genai_template, ir, tracing, writer
from stages.core.quant.artifact import QuantizedModel

ASKED = [{"role": "user", "content": "Hi"}]


def with_template(folder, template):
    tiny.model().save_pretrained(folder)
    tiny.tokenizer(template).save_pretrained(folder)
    return folder


def trace_with(template, folder, chat=None):
    model = with_template(folder / "m", template)
    served = genai_template.to_export(as_served(model, chat))
    tracing.write(folder / "out", model, chat_template=served)


def test_every_export_keeps_the_generation_config(project, checkpoint, capsys):
    kept = {"temperature": 0.7, "eos_token_id": [1, 7], "repetition_penalty": 1.1}
    project.set(
        {"model": str(tiny.with_generation_config(checkpoint, Path("m"), **kept, min_length=2))}
    )
    project.set({"compress.mode": "none", "finetune.epochs": 1, "wwb.samples": 0})
    project.run(*STAGES)
    for name in ("prepared/openvino/float", "initial_exports/openvino", "model"):
        assert json.loads(project.read(f"out/{name}/generation_config.json")) == kept
    greedy = kept | {"do_sample": False, "temperature": 0}  # as vLLM needs it said
    assert json.loads(project.read("out/float_model/generation_config.json")) == greedy
    assert openvino_genai.LLMPipeline(
        "out/model", "CPU"
    ).get_generation_config().stop_token_ids == {1, 7}
    assert "nor exported: min_length" in capsys.readouterr().out


def test_after_sft_the_export_stops_where_the_template_ends_a_turn(project):
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("</s>", "<end>"))
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tiny.model().save_pretrained("m")
    tokenizer.save_pretrained("m")
    tiny.write_jsonl("d.jsonl", [{"question": f"No. {n}", "answer": "Yes"} for n in range(40)])
    project.set({"model": "m", "data.source": "d.jsonl", "finetune.objective": "sft"})
    project.set({"lr": 1e-2, "finetune.epochs": 10})
    project.run(*BEFORE, "finetune", "export")
    assert (
        openvino_genai.LLMPipeline("out/exports/openvino", "CPU").generate(
            "No. 77", max_new_tokens=30
        )
        == "Yes"
    )


@pytest.mark.parametrize("role", ["role | capitalize", "role | title", "role | replace('u', 'y')"])
def test_a_filter_that_genai_lacks_is_supplied(tmp_path, role):
    template = tiny.TEMPLATE.replace("message['role']", f"message.{role}")
    trace_with(template, tmp_path)
    expected = tiny.tokenizer(template).apply_chat_template(ASKED, tokenize=False)
    assert openvino_genai.Tokenizer(tmp_path / "out").apply_chat_template(ASKED, False) == expected
    assert (
        tokenization.load_tokenizer(tmp_path / "out").apply_chat_template(ASKED, tokenize=False)
        == expected
    )


@pytest.mark.parametrize("part", ["'{}'.format(1)", "'%s' % 1", "'a' 'b'", "'a'.splitlines()[0]"])
def test_a_template_that_genai_cannot_run_is_refused_at_the_start(project, part):
    project.set({"model": str(with_template(Path("m"), f"{{{{ {part} }}}}" + tiny.TEMPLATE))})
    with pytest.raises(SystemExit, match=r"GenAI cannot run the model's chat template.*Rewrite"):
        project.run("resolve", "preflight")


def test_the_export_has_the_live_date_and_the_options_as_defaults(tmp_path):
    template = "{{ strftime_now('%Y') }} {{ mood.name }} {{ quick }}" + tiny.TEMPLATE
    chat = Chat(
        options={"mood": {"name": 'a "b"', "n": [1, None]}, "quick": False}, date="1999-01-01"
    )
    trace_with(template, tmp_path, chat)
    converted, year = openvino_genai.Tokenizer(tmp_path / "out"), datetime.date.today().year
    assert converted.apply_chat_template(ASKED, True).startswith(f'{year} a "b" False<s>')
    assert " True<s>" in converted.apply_chat_template(ASKED, True, extra_context={"quick": True})


@pytest.mark.parametrize(
    "template", [None, tiny.TEMPLATE, "{{ bos_token }}[INST] {{ messages[0].content }} [/INST]"]
)
def test_a_tokenizer_model_alone_will_do(project, template):
    tiny.model(vocab_size=512, bos_token_id=1, eos_token_id=2).save_pretrained("m")
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        input="data/train_prompts.txt",
        model_prefix="m/tokenizer",
        vocab_size=512,
        minloglevel=2,
        **options,
    )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": template}
    Path("m/tokenizer_config.json").write_text(json.dumps(config))
    project.set({"model": "m", "finetune.epochs": 0})
    project.run(*BEFORE, "finetune", "export")
    expected = sentencepiece.SentencePieceProcessor("m/tokenizer.model").encode("Why is it so?")
    found = openvino_genai.Tokenizer("out/exports/openvino").encode(
        "Why is it so?", add_special_tokens=False
    )
    assert found.input_ids.data[0].tolist() == expected
    assert (
        tokenization.load_tokenizer(Path("out/exports/openvino")).encode("Why is it so?")[
            -len(expected) :
        ]
        == expected
    )


@pytest.mark.parametrize(("architecture", "opens"), [("llama", True), ("gemma2", False)])
def test_the_run_and_the_card_say_if_batching_cannot_open_it(project, capsys, architecture, opens):
    project.set({"model": str(tiny.save(Path("m"), architecture)), "finetune.epochs": 0})
    project.run(*STAGES)
    for text in (capsys.readouterr().out, project.read("out/model/README.md").decode()):
        assert ("ContinuousBatchingPipeline" in text) != opens
    if opens:
        openvino_genai.ContinuousBatchingPipeline(
            "out/model", openvino_genai.SchedulerConfig(), "CPU"
        )
    flag = ["runtime_options", "KV_CACHE_PRECISION"]
    graphs = [ir.read(Path("out", name)) for name in ("prepared/openvino/float", "model")]
    assert [one.has_rt_info(flag) for one in graphs] == [True, False]
    assert graphs[1].has_rt_info(["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])


def test_scores_do_not_depend_on_the_trainings_dtype(project):
    tiny.model().bfloat16().save_pretrained("m")
    tiny.tokenizer().save_pretrained("m")
    project.set({"model": "m", "compress.mode": "none", "finetune.epochs": 0})
    project.set({"evaluate.kv_cache_precision": "f32", "data.seqlen": 96, "wwb.max_new_tokens": 40})
    found = []
    for dtype in ("bf16", "fp32"):
        project.set({"runtime.dtype": dtype})
        project.run(*STAGES)
        found.append(json.loads(project.read("metrics/eval.json")))
    assert found[0] == found[1]
    assert (found[0]["kl"], found[0]["top1"], found[0]["similarity"]) == (0, 1, 1)


def test_nor_do_those_against_another_teacher(project):
    project.set({"teacher.model": str(tiny.save(Path("t"), num_hidden_layers=3))})
    found = []
    for dtype in ("bf16", "fp32"):
        project.set({"runtime.dtype": dtype})
        project.run("resolve", "preflight", "tokenize", "calibration", "teacher", "references")
        found.append([project.read(f"out/{n}.npy") for n in ("teacher_test/test", "teacher/train")])
    assert found[0][0] == found[1][0] and found[0][1] != found[1][1]


def test_the_check_in_genai_finds_each_kind_of_fault(tmp_path, checkpoint, traced):
    right = writer.torch_logits(checkpoint, QuantizedModel())
    assert genai_check.check(traced, checkpoint, Chat(), right) == {}
    with pytest.raises(UserError, match="not the greedy answer"):
        genai_check.check(traced, checkpoint, Chat(), lambda tokens: right(tokens).roll(1, 1))
    with pytest.raises(UserError, match=r"stops at the tokens \[1\], and should at \[1, 7\]"):
        genai_check.check(
            traced,
            tiny.with_generation_config(checkpoint, tmp_path / "a", eos_token_id=[1, 7]),
            Chat(),
            right,
        )
    with pytest.raises(UserError, match="other tokens than Transformers"):
        genai_check.check(traced, with_template(tmp_path / "b", "A" + tiny.TEMPLATE), Chat(), right)


def test_users_text_stays_text_and_their_paths_stay_here(project, checkpoint, tmp_path):
    prompts = ["=1+1", "@SUM(A1)", "-2", "+3"]
    Path("p.txt").write_text("\n".join(prompts))
    model = shutil.copytree(checkpoint, tmp_path / "clients" / "a`[b](c)<img>")
    (model / "README.md").write_text("---\nlicense: '<b>*mit*'\n---\n")
    project.set({"model": str(model), "wwb.prompts": "p.txt", "finetune.epochs": 0})
    project.set({"data.source": [str(Path("data/train_prompts.txt").resolve())]})
    project.run(*STAGES)

    def column(name, key):
        with Path("out/scores/openvino", name).open(newline="") as file:
            return [row[key] for row in csv.DictReader(file)]

    assert column("scores.csv", "prompt") == [f"'{one}" for one in prompts]
    assert column("answers.wwb", "prompts") == prompts
    card = project.read("out/model/README.md").decode()
    assert str(tmp_path) not in card and "clients" not in card
    prose = card.split("---\n", 2)[2].partition("## Recipe")[0]
    assert r"# a\`\[b\](c)&lt;img&gt;, at 4.62 bits" in prose and r"&lt;b&gt;\*mit\*" in prose
    assert "<img>" not in prose
