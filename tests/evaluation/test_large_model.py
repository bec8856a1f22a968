"""A large model is scored in torch, and OpenVINO runs only a sample of it."""

import json
from pathlib import Path

import pytest
from runs import STAGES

from stages.core.model import original_model


def test_torch_gives_the_scores_and_a_broken_graph_fails_on_the_sample(project, monkeypatch):
    def scores(*stages):
        project.run(*stages)
        return json.loads(project.read("metrics/eval.json"))

    project.set({"evaluate.kv_cache_precision": "u8", "finetune.epochs": 1})
    project.set({"evaluate.dynamic_quantization_group_size": 32, "gates.max_worst_kl": 1})
    project.set({"gates.max_kl": 1, "gates.min_top1": None})
    project.set({"gates.min_similarity": None, "gates.max_runaway": None})
    small = scores(*STAGES)
    assert small["passed"] and 0 < small["runtime_kl"] < 0.005

    monkeypatch.setattr(original_model, "_MOST_WEIGHTS_IN_FP32", 0)
    large = scores("references", "score_initial", "export", "score", "evaluate")
    assert large["passed"] and 0 < large["runtime_kl"] < 0.005 and large.keys() == small.keys()
    assert large["kl_by_kind"] == pytest.approx(small["kl_by_kind"], rel=0.1)
    assert large["tuning"]["kept_epoch"]

    graph = Path("out/exports/openvino/openvino_model.xml")
    text = graph.read_text()
    graph.unlink()
    graph.write_text(text.replace('type="Swish" version="opset4"', 'type="Tanh"  version="opset1"'))
    broken = scores("score", "evaluate")
    assert (broken["kl"], broken["similarity"]) == (large["kl"], large["similarity"])
    assert not broken["passed"] and broken["runtime_kl"] > 0.1
    assert "FAILED: KL divergence that the runtime adds" in project.read("out/report.html").decode()
