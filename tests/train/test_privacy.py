"""What tuning hands out names no folder of this machine, and holds none of the user's text."""

import json
import shutil
from pathlib import Path

import pytest

from stages.core.model import devices, loading
from stages.core.model.ranks import ALONE
from stages.core.pipeline import pins
from stages.core.train import wandb_logging
from stages.core.train.settings import Wandb
from stages.core.train.trainable import peft_lora


@pytest.mark.parametrize(
    ("place", "name"), [("models/m", "models/m"), ("../m", "../m"), ("../alice/m", "m")]
)
def test_an_adapter_names_no_folder_outside_the_pipelines(project, checkpoint, place, name):
    adapters = peft_lora.learner(loading.load(checkpoint), 4, 0, devices.CPU, ALONE).state().weights
    pin = pins.Pin("local", str(shutil.copytree(checkpoint, Path(place).resolve())))
    peft_lora.save(Path("adapter"), loading.load(checkpoint), 4, adapters, pin)
    config = json.loads(project.read("adapter/adapter_config.json"))
    assert config["base_model_name_or_path"] == name


def test_weights_and_biases_gets_scores_and_parameters_but_no_path(project):
    pytest.importorskip("wandb")
    curves = Path("loss.csv"), Path("validation.csv")
    for file in curves:
        file.write_text("step,loss\n1,0.5\n")
    config = {"model": "/home/alice/llama", "data": {"source": [{"source": "~/alice/chats.jsonl"}]}}
    tracker = Wandb(project="tests", offline=True), config | {"teacher": "org/big"}
    wandb_logging.conclude(tracker, curves, {"kl_against": "/home/alice/teacher"})
    (run,) = Path("logs/wandb").glob("offline-run-*")
    sent = next(run.glob("*.wandb")).read_bytes()
    assert all(word in sent for word in (b"chats.jsonl", b"org/big", b"kl_against"))
    assert b"alice" not in sent and str(project.folder).encode() not in sent
    assert not list(run.glob("files/media/**/*")) and not list(run.glob("files/*metadata.json"))
