"""The accuracy benchmark's contenders, on a tiny model."""

from pathlib import Path

import pytest
import tiny
from test_step import no_compiler  # noqa: F401

from benchmarks import accuracy, contenders
from stages.core.errors import UserError


@pytest.mark.parametrize("method", ["stock_loop", "nncf_on_ir", "compress"])
def test_a_contender_is_timed_and_scored(project, monkeypatch, method):
    monkeypatch.setenv("PYTHONPATH", str(tiny.ROOT))
    project.run("resolve", "preflight", "corpus", "tokenize", "rotate")
    found = contenders.run(method, Path("data/eval_prompts.txt"), 2)
    assert found["seconds"] > 0 and 0.001 < found["kl"] < 0.1
    assert f"| {found['kl']:.4f} |" in accuracy.table({"stock": found})


def test_results_of_another_protocol_are_not_mixed_in(project):
    Path("results.json").write_text('{"protocol": ["a"], "results": {"rtn": {"kl": 1}}}')
    assert accuracy._earlier_results(["a"]) == {"rtn": {"kl": 1}}
    with pytest.raises(UserError, match="another --folder"):
        accuracy._earlier_results(["b"])
