"""A pin names one exact version of an input: a content hash, or a commit on the hub."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from stages.core import paths
from stages.core.base import artifacts
from stages.core.errors import UserError, first_line


@dataclass(frozen=True)
class Pin:
    """One version of a model or of data. `off` stands for an input that is not used."""

    kind: Literal["local", "hub", "off"]
    name: str = ""
    version: str = ""
    remote_code: bool = False  # A model's own Python files may run.


OFF = Pin("off")
_HUB_SECONDS = 10


def write(path: Path, pin: Pin) -> None:
    """Stores one pin."""
    artifacts.write_record(path, **asdict(pin))


def read(path: Path) -> Pin:
    """Returns the pin that `write` stored."""
    return Pin(**artifacts.read_record(path))


def write_all(path: Path, blend: list[Pin]) -> None:
    """Stores the pins of a blend of sources."""
    if len(blend) == 1:
        write(path, blend[0])
    else:
        artifacts.write_record(path, blend=[asdict(pin) for pin in blend])


def read_all(path: Path) -> list[Pin]:
    """Returns the pins that `write_all` or `write` stored."""
    record = artifacts.read_record(path)
    return [Pin(**fields) for fields in record.get("blend", [record])]


def may_run_code() -> bool:
    """Whether the user has allowed the models' own code, in `runtime.trust_remote_code`."""
    return paths.MODEL_PIN.exists() and read(paths.MODEL_PIN).remote_code


def fetch(pin: Pin) -> Path:
    """Returns the pinned file or model folder on this machine, downloading it if need be."""
    if pin.kind == "local":
        return paths.locate(pin.name)
    folder = _download(pin, [*_small_files(pin), "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        _download(pin, ["pytorch_model*.bin"])
    return folder


def fetch_config(pin: Pin) -> Path:
    """Returns a folder with the model's config, without downloading its weights."""
    if pin.kind == "local":
        return paths.locate(pin.name)
    return _download(pin, ["config.json", *(["*.py"] if pin.remote_code else [])])


def fetch_tokenizer(pin: Pin) -> Path:
    """Returns a folder with the model's tokenizer and configs, without downloading its weights."""
    if pin.kind == "local":
        return paths.locate(pin.name)
    return _download(pin, _small_files(pin))


def _small_files(pin: Pin) -> list[str]:
    code = ["*.py", "*.tiktoken"] if pin.remote_code else []
    return ["*.json", "*.txt", "*.model", "*.jinja", *code]


def notices(pin: Pin) -> Path | None:
    """Returns a folder with the model's card and licence files, if they can be had."""
    if pin.kind == "local":
        return paths.locate(pin.name)
    try:
        return _download(pin, ["README.md", "LICENSE*", "LICENCE*", "NOTICE*"])
    except UserError:
        return None


def _download(pin: Pin, patterns: list[str]) -> Path:
    """Asks the hub only until a download has been seen to finish, which a note records."""
    import httpx
    from huggingface_hub import constants, snapshot_download

    request = json.dumps([pin.name, pin.version, patterns, str(constants.HF_HUB_CACHE)])
    note = paths.workspace() / ".dvc/tmp/downloads" / hashlib.sha256(request.encode()).hexdigest()
    local = _is_complete(note) or _is_cut_off(pin)
    # Many repositories also hold the weights in other layouts.
    copies = ["onnx/*", "openvino/*", "original/*", "runs/*", "consolidated*"]
    try:
        folder = Path(
            snapshot_download(
                pin.name,
                revision=pin.version,
                allow_patterns=patterns,
                ignore_patterns=copies,
                local_files_only=local,
            )
        )
    except (OSError, httpx.HTTPError) as error:
        raise UserError(
            f"cannot download {pin.name} at {pin.version} ({first_line(error)}). Check the "
            "connection; for a gated model, accept its terms and run `hf auth login`."
        ) from error
    if not local:
        with artifacts.replacing(note) as draft:
            draft.write_text(json.dumps([str(file) for file in folder.rglob("*")]))
    return folder


def _is_complete(note: Path) -> bool:
    return note.exists() and all(Path(file).exists() for file in json.loads(note.read_text()))


def _is_cut_off(pin: Pin) -> bool:
    """Whether the model is cached and the hub out of reach. A download would wait without end."""
    import httpx
    from huggingface_hub import HfApi, constants, try_to_load_from_cache

    if constants.HF_HUB_OFFLINE:
        return True
    if try_to_load_from_cache(pin.name, "config.json", revision=pin.version):
        try:
            with suppress(OSError):  # It has answered, and the download will say what.
                HfApi().repo_info(pin.name, revision=pin.version, timeout=_HUB_SECONDS)
        except httpx.HTTPError:
            return True
    return False
