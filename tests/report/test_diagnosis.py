import pytest

from stages.core.report import diagnosis, summary

RECIPE = {"lr": 2e-4, "compress.init": "gptq"}


@pytest.mark.parametrize(
    ("rows", "kept", "itself", "said"),
    [
        ("0,2.0,1\n16,1.999,1", 1, False, "-0.05%: the run was too short, or its rate"),
        ("0,2.0,1\n16,1.999,1", 0, True, "no tuned state was kept. After GPTQ, raising compress"),
        ("0,2.0,0\n16,2.5,0", 0, False, "2 steps at lr 0.0002 changed the validation loss by +25"),
        ("0,2.0,0\n8,1.5,0\n16,2.5,0", 1, False, None),
        ("0,2.0,1", 0, False, None),
        ("0,2.0,0\n8,1.0,0\n8,2.2,1\n16,2.1,1", 1, False, "Lower lr"),
    ],
)
def test_a_run_that_changed_nothing_or_did_harm_gets_advice(tmp_path, rows, kept, itself, said):
    (steps := tmp_path / "loss.csv").write_text("step,loss\n1,2\n2,2")
    (checks := tmp_path / "validation.csv").write_text(f"step,loss,rounded\n{rows}")
    notes = diagnosis.of_training(summary.tuning(steps, checks, kept), RECIPE, itself)
    assert [said in note for note in notes] == [True] * bool(said)
