import copy
import ctypes
import functools
import shutil
import struct

import hypothesis
import pytest
import tiny
import torch
import yaml

from stages.core import paths
from stages.core.data.readers import yaml_files
from stages.core.pipeline.settings import Params
from stages.core.train import loop

pytest_plugins = ["real_dvc"]
hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=50, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Each of these takes as long as many others, so it must not be left for last."""
    items.sort(key=lambda item: item.path.name not in ("test_dvc.py", "test_team.py"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def no_signal_stack():
    """OpenVINO sets one up, and frees it with its plugin. A signal in a later test would crash."""
    disabled = struct.pack("PiN", 0, 2, 0)  # a stack_t with SS_DISABLE
    assert ctypes.CDLL(None).sigaltstack(disabled, None) == 0


@pytest.fixture(scope="session", autouse=True)
def parameters_parsed_once():
    """Every stage reads params.yaml several times, which adds up over thousands of tiny runs."""
    parse = functools.lru_cache(yaml_files.parse)
    copied = functools.wraps(yaml_files.parse)(lambda *given: copy.deepcopy(parse(*given)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(yaml_files, "parse", copied)
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def traced(tmp_path_factory, checkpoint):
    from stages.core.formats.openvino import tracing

    tracing.write(folder := tmp_path_factory.mktemp("traced"), checkpoint)
    return folder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def project(tmp_path, monkeypatch, checkpoint, encoder):
    """The current folder, with parameters for a run of seconds on a tiny Llama."""
    folder = tmp_path / "project"
    shutil.copytree(tiny.ROOT / "data", folder / "data", ignore=_not_shipped)
    (folder / "params.yaml").write_text(yaml.safe_dump(Params().model_dump(mode="json")))
    monkeypatch.chdir(folder)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    made = tiny.Project(folder)
    encoders = {f"{section}.similarity_model": str(encoder) for section in ("wwb", "selection")}
    made.set(tiny.SMALL_RUN | encoders | {"model": str(checkpoint)})
    return made


@pytest.fixture
def few_kinds(tmp_path, monkeypatch):
    """Two test texts in place of all, for a test of something else than the kinds of text."""
    rows = (tiny.ROOT / paths.TEST_TEXTS).read_text("utf-8").splitlines(keepends=True)
    (tmp_path / "kinds.jsonl").write_text(rows[0] + rows[6], "utf-8")
    monkeypatch.setattr(paths, "TEST_TEXTS", tmp_path / "kinds.jsonl")


@pytest.fixture
def embedding(tmp_path, monkeypatch, checkpoint):
    """The current folder, with the shipped data and a tiny Llama."""
    folder = tmp_path / "embedding"
    shutil.copytree(tiny.ROOT / "embed/data", folder / "data")
    shutil.copy(tiny.ROOT / "embed/params.yaml", folder)
    monkeypatch.chdir(folder)
    monkeypatch.delenv("DVC_ROOT", raising=False)
    made = tiny.Project(folder)
    made.set({"model": str(checkpoint), "runtime.device": "cpu", "lr": 5e-3, "lora.rank": 4})
    made.set({"evaluate.every_steps": 3, "evaluate.interim_samples": 4, "export.group_size": 32})
    return made


def _not_shipped(_, names):
    return [name for name in names if not name.endswith("_prompts.txt")]


@pytest.fixture
def steps(monkeypatch):
    """Counts steps, and calls what the test puts in `before` ahead of the step of that number."""

    def counted(*args):
        counted.taken += 1
        counted.before.pop(counted.taken, lambda: None)()
        return real(*args)

    real, counted.taken, counted.before = loop.take_step, 0, {}
    monkeypatch.setattr(loop, "take_step", counted)
    return counted


@pytest.fixture
def no_compiler(monkeypatch):
    """Run the stock loop as NNCF does on a machine with no compiler, which saves minutes."""
    from nncf.torch.quantization import quantize_functions
    from nncf.torch.quantization.reference import ReferenceQuantizedFunctions

    monkeypatch.setattr(
        quantize_functions, "QuantizedFunctionsCPU", vars(ReferenceQuantizedFunctions)
    )
    with torch.compiler.set_stance("force_eager"):
        yield
