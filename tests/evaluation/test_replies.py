"""After `sft` on conversations, the verdict is on the replies."""

import csv
import json
import random
from pathlib import Path

import openvino_genai
import pytest
import tiny
from runs import STAGES

from stages.core import paths
from stages.core.data import requests, served
from stages.core.evaluation import intervals, wwb
from stages.core.pipeline import artifacts
from stages.core.report import task_results

SYSTEM = "Name the colour."
WORDS = {"sky": "blue", "grass": "green", "rose": "red"}


def task(project, system=SYSTEM, held_out=12):
    draw = random.Random(0)
    rows = [(system, f"{draw.randrange(10**4)} {word}", WORDS[word]) for word in list(WORDS) * 36]
    for name, own in {"train.csv": rows[12:], "test.csv": rows[:held_out]}.items():
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows([("system", "question", "answer"), *own])
    project.set({"data.source": "train.csv", "data.test": "test.csv", "finetune.objective": "sft"})
    auto = "data.samples", "data.seqlen", "data.validation_samples", "finetune.epochs"
    project.set(dict.fromkeys(auto, "auto") | {"wwb.samples": 0, "lr": 1e-2})
    return rows[:12]


def system_prompt():
    return served.read(paths.PREFLIGHT, paths.MODEL_PIN).chat.system


def test_a_model_that_has_learnt_passes_and_is_served_as_it_was_scored(project, capsys):
    rows = task(project)
    project.set({"compress.init": "gptq", "compress.calibration_samples": 24})
    project.run(*STAGES)
    metrics, printed = json.loads(project.read("metrics/eval.json")), capsys.readouterr().out
    assert metrics["passed"] and metrics["exact_match"] == metrics["float"]["exact_match"] == 1
    assert metrics["original"]["exact_match"] == 0 and metrics["tuning"]["kept_epoch"] > 1
    assert [model["task_score"] for model in (metrics, metrics["float"], metrics["original"])] == [
        1,
        1,
        0,
    ]
    assert metrics["replies"]["guessing"] == 0.333333 and metrics["replies"]["count"] == 12
    # What rounding cost is small beside what tuning changed, and has another reference.
    assert metrics["kl"] == metrics["kl_to_float"] < metrics["kl_to_original"] / 100
    assert metrics["worst_kl"] < metrics["float"]["worst_kl"] / 5
    assert metrics["kl"] < metrics["baseline"]["kl"] and metrics["top1"] == 1
    with Path("out/replies.csv").open(encoding="utf-8-sig", newline="") as file:
        table = {(r["asked"], r["openvino_reply"], r["float_score"]) for r in csv.DictReader(file)}
    assert table == {(asked, reply, "1") for _, asked, reply in rows}
    pipeline = openvino_genai.LLMPipeline("out/model", "CPU")
    assert all(pipeline.generate(asked, max_new_tokens=8) == reply for _, asked, reply in rows)

    page, card = (project.read(f"out/{n}").decode() for n in ("report.html", "model/README.md"))
    assert all(
        text.rindex("100.0% ± 24.3%") < text.rindex("PASSED") for text in (printed, page, card)
    )
    assert "tuning alone moved the model" in printed and f"```text\n{SYSTEM}\n```" in card
    assert all(asked in page and asked not in card for _, asked, _ in rows)

    assert all("KL from the tuned float model, by kind" in text for text in (printed, page, card))

    # An edit to the user's scorer renews the verdict alone.
    keys = {file: file.read_bytes() for file in Path("out/keys").glob("*.json")}
    project.set({"task.scorer": "mine.py:score"})
    for colour, score in (("blue", 0.666667), ("pink", 1)):
        Path("mine.py").write_text(
            f"score = lambda reply, expected: reply == expected != '{colour}'"
        )
        project.run("resolve", "evaluate")
        metrics = json.loads(project.read("metrics/eval.json"))
        assert metrics["task_score"] == score and metrics["exact_match"] == 1
    changed = {file.stem for file, key in keys.items() if file.read_bytes() != key}
    assert changed == {"evaluate", "provenance"}

    tuned = project.read("out/keys/tune_float.json"), project.read("out/preflight/manifest.json")
    project.set({"compress.size_mb": 0.07, "compress.group_size": 64})
    project.set({"export.formats": ["openvino", "gguf-Q8_0"]})
    project.run("resolve", "preflight")
    assert tuned == (
        project.read("out/keys/tune_float.json"),
        project.read("out/preflight/manifest.json"),
    )


def test_a_model_that_has_hardly_moved_fails_with_the_reason(project):
    task(project, held_out=6)
    project.set({"lr": 1e-6, "finetune.epochs": 1, "export.formats": ["compressed-tensors"]})
    project.run(*STAGES)
    assert not json.loads(project.read("metrics/eval.json"))["passed"]
    page = project.read("out/report.html").decode()
    assert (
        "Task score against guessing is 0.0%, and should be at least 50.0%" in page
        and "raise lr" in page
    )
    thin = "The number of held-out replies is 6, and should be at least 10"
    assert thin in page and thin in project.read("out/compressed_tensors/README.md").decode()


def test_a_limit_on_exact_match_is_refused_before_any_tuning_if_the_data_has_no_replies(project):
    project.set({"finetune.objective": "sft", "gates.min_exact_match": 0.99})
    with pytest.raises(SystemExit, match="no held-out row is a conversation"):
        project.run("resolve", "preflight", "tokenize")
    task(project)
    project.run("resolve", "preflight", "tokenize")
    assert len(requests.read(Path("out/tokens"))) == 12


@pytest.mark.parametrize(("given", "settled"), [(None, SYSTEM), ("Mine.", "Mine."), ("", "")])
def test_the_datas_system_prompt_is_only_the_default(project, given, settled):
    task(project)
    project.set({"chat.system": given})
    project.run("resolve", "preflight")
    assert system_prompt() == settled
    with Path("train.csv").open("a") as file:
        file.write("Another.,sea,blue\n")
    project.run("resolve", "preflight")
    assert system_prompt() == given


def test_a_request_is_the_conversation_up_to_its_last_reply(project):
    chats = tiny.conversations(30)
    tiny.write_jsonl("chats.jsonl", [{"messages": chat} for chat in chats])
    project.set({"data.source": "chats.jsonl", "finetune.objective": "sft", "data.seqlen": "auto"})
    project.set({"chat.system": SYSTEM, "data.test_samples": 6})
    project.run("resolve", "preflight", "tokenize")
    found = requests.read(Path("out/tokens"))
    by_reply, tokenizer = {chat[-1]["content"]: chat[:-1] for chat in chats}, tiny.tokenizer()
    for request in found:
        asked = [{"role": "system", "content": SYSTEM}, *by_reply[request["written"]]]
        text = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(request["prompt"]) == text and request["messages"] == asked
    assert len(found) > 2
    assert SYSTEM in "".join(
        text for text, _ in artifacts.read_manifest(Path("out/tokens"))["example"]
    )


def test_tool_calls_are_learnt_read_back_and_graded(project, capsys):
    def row(number, word):
        call = {"name": word, "arguments": json.dumps({"is": WORDS[word], "n": 1})}
        reply = {"role": "assistant", "tool_calls": [{"function": call}]}
        return {"messages": [{"role": "user", "content": f"{number} {word}"}, reply]}

    rows = [row(*numbered) for numbered in enumerate(list(WORDS) * 30)]
    tiny.write_jsonl("train.jsonl", rows[12:])
    # Two rows ask for one tool and expect another.
    rows[0]["messages"][1] = rows[3]["messages"][1] = rows[1]["messages"][1]
    tiny.write_jsonl("test.jsonl", rows[:12])
    task(project)
    project.set({"data.source": "train.jsonl", "data.test": "test.jsonl", "finetune.epochs": 12})
    project.set({"export.formats": ["compressed-tensors"], "compress.mode": "int8"})
    project.run(*STAGES)
    metrics, printed = json.loads(project.read("metrics/eval.json")), capsys.readouterr().out
    right = round(10 / 12, 6)
    assert metrics["passed"] and metrics["task_score"] == right
    assert metrics["task"] == {"valid": 1, "tool": right, "fields": {"is": right, "n": 1}}
    page = project.read("out/report.html").decode()
    assert all("It confused tools by giving sky for grass in 2 rows." in t for t in (printed, page))
    assert "tools (like your data)" in page and "most on tools text" not in printed


def test_free_text_is_scored_by_its_meaning(project, encoder):
    tiny.write_jsonl("chats.jsonl", [{"messages": chat} for chat in tiny.conversations(20)])
    project.set({"data.source": "chats.jsonl", "finetune.objective": "sft", "data.seqlen": "auto"})
    project.set({"wwb.samples": 0})
    project.run("resolve", "preflight", "tokenize", "references")
    base = task_results.baselines(paths.TOKENS, paths.ORIGINAL_EVALUATION, Path("none"), "auto")
    cases, original = base.task.cases, base.models["original"]
    texts = [case.expected.content for case in cases], [grade.text for grade in original.grades]
    cosines = wwb.similarity(wwb.load_encoder(encoder), *texts)
    free = [number for number, case in enumerate(cases) if case.kind == "free text"]
    assert free and 0 < base.notes["guessing"] < 1
    assert [original.grades[n].score for n in free] == pytest.approx(
        [cosines[n] for n in free], abs=1e-4
    )


def test_the_interval_of_a_share_is_wilsons():
    from scipy import stats

    for right in (0, 3, 180, 200):
        low, high = stats.binomtest(right, 200).proportion_ci(method="wilson")
        furthest = max(high - right / 200, right / 200 - low)
        assert intervals.of_share(right / 200, 200) == pytest.approx(furthest, rel=1e-3)


@pytest.mark.parametrize("absorb", ["reround", "quantizer"])
def test_a_layers_error_does_not_count_what_was_learnt(project, absorb):
    task(project)
    project.set({"export.formats": ["compressed-tensors"], "compress.mode": "int8"})
    project.set({"finetune.absorb": absorb, "finetune.epochs": 1})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    assert metrics.get("float", metrics)["worst_kl"] > 0.005  # 8 bits give 1e-4
    (errors,) = artifacts.read_manifest(paths.SCORES / "compressed-tensors")["layers"].values()
    assert all(0 < error < 0.03 for error in errors["own"] + errors["accumulated"])
    page = project.read("out/report.html").decode()
    assert ("also holds what it has learnt" in page) == (absorb == "quantizer")
    assert ("measured before tuning" in page) == (absorb == "quantizer")
