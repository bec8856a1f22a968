"""Downloads from a hub that fails at any point."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import httpx
import huggingface_hub
import pytest
from huggingface_hub.errors import HfHubHTTPError

from stages.core.errors import UserError
from stages.core.pipeline import pinning, pins

PIN = pins.Pin("hub", "a/m", "a" * 40)


@pytest.fixture
def hub(project, checkpoint, tmp_path, monkeypatch):
    """Has the tiny model under any name, and answers with 503 once its `patience` is spent."""
    state = SimpleNamespace(asked=[], patience=10**6)

    def answer(name):
        state.asked.append(name)
        if len(state.asked) > state.patience:
            response = httpx.Response(503, request=httpx.Request("GET", "https://hub.invalid"))
            raise HfHubHTTPError("503", response=response)

    def repo_info(_, name, revision, timeout):
        assert timeout <= 30
        answer(name)
        return SimpleNamespace(
            siblings=[SimpleNamespace(rfilename=file.name) for file in checkpoint.iterdir()]
        )

    def download(name, file, revision):
        answer(name)
        folder = tmp_path / "hub" / f"models--{name.replace('/', '--')}" / "snapshots" / revision
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(checkpoint / file, folder)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", repo_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return state


def test_preflight_fetches_all_and_no_later_stage_asks_the_hub(project, hub):
    names = {"model": "a/m", "wwb.similarity_model": "a/w", "selection.similarity_model": "a/s"}
    pinning.REVISIONS.write_text("".join(f"{name}: {'a' * 40}\n" for name in names.values()))
    project.set(names | {"finetune.select_by": "similarity", "export.formats": ["gguf"]})
    project.run("resolve", "preflight")
    assert set(hub.asked) == set(names.values())
    hub.asked.clear()
    project.run("tokenize", "references")
    assert hub.asked == []

    hub.patience = 0
    project.run("preflight")
    assert Path("out/preflight/manifest.json").exists()


@pytest.mark.parametrize("answers", range(8))
def test_a_download_that_breaks_off_is_never_taken_for_whole(hub, checkpoint, answers):
    pins.fetch_config(PIN)
    hub.patience = len(hub.asked) + answers
    with pytest.raises(UserError, match=r"cannot download a/m .*503"):
        pins.fetch(PIN)
    hub.patience = 10**6
    names = [{file.name for file in folder.iterdir()} for folder in (pins.fetch(PIN), checkpoint)]
    assert names[0] == names[1]
