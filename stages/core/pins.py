"""A pin names one exact version of an input: a content hash, or a commit on the hub."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from stages.core import artifacts, paths
from stages.core.errors import UserError, first_line


@dataclass(frozen=True)
class Pin:
    kind: Literal["local", "hub", "off"]
    name: str = ""
    version: str = ""


OFF = Pin("off")


def write(path: Path, pin: Pin) -> None:
    artifacts.write_record(path, **asdict(pin))


def read(path: Path) -> Pin:
    return Pin(**artifacts.read_record(path))


def fetch(pin: Pin) -> Path:
    """The pinned file or model folder on this machine, downloaded if need be."""
    if pin.kind == "local":
        return paths.locate(pin.name)
    folder = _download(pin, ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        _download(pin, ["pytorch_model*.bin"])
    return folder


def _download(pin: Pin, patterns: list[str]) -> Path:
    import httpx
    from huggingface_hub import snapshot_download

    # Many repositories also hold the weights in other layouts.
    copies = ["onnx/*", "openvino/*", "original/*", "runs/*", "consolidated*"]
    try:
        return Path(
            snapshot_download(
                pin.name, revision=pin.version, allow_patterns=patterns, ignore_patterns=copies
            )
        )
    except (OSError, httpx.HTTPError) as error:
        raise UserError(
            f"cannot download {pin.name} at {pin.version} ({first_line(error)}). Check the "
            "connection; for a gated model, accept its terms and run `hf auth login`."
        ) from error
