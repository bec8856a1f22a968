import pytest

from stages.core.reporting import diagnosis

RECIPE = {"lr": 2e-4, "compress.init": "gptq"}


@pytest.mark.parametrize(
    ("rows", "itself", "said"),
    [
        ("step,loss\n0,2.0\n16,1.999", False, "only -0.05%: the run was too short, or its rate"),
        ("step,loss\n0,2.0\n16,1.999", True, "raising compress.calibration_samples"),
        ("step,loss\n0,2.0\n16,2.5", False, "16 steps at lr 0.0002 raised the validation loss"),
        ("step,loss\n0,2.0\n8,1.5\n16,2.5", False, None),
        ("step,loss\n0,2.0", False, None),
        # Rounding's cost is not mistaken for what the steps did.
        ("step,loss,rounded\n0,2.2,1\n0,2.0,0\n16,2.0,0\n16,2.1,1", False, "Raise lr"),
    ],
)
def test_a_run_that_changed_nothing_or_did_harm_gets_advice(tmp_path, rows, itself, said):
    (tmp_path / "validation.csv").write_text(rows)
    notes = diagnosis.of_training(tmp_path / "validation.csv", RECIPE, itself)
    assert [said in note for note in notes] == [True] * bool(said)
