"""A pin names one exact version of an input: a content hash, or a commit on the hub."""

import errno
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Literal

from stages.core import paths
from stages.core.errors import UserError, first_line
from stages.core.pipeline import artifacts, digests


@dataclass(frozen=True)
class Pin:
    """One version of a model or of data. `off` stands for an input that is not used."""

    kind: Literal["local", "hub", "off"]
    name: str = ""
    version: str = ""
    remote_code: bool = False  # A model's own Python files may run.
    is_model: bool = False  # Its card, licence and pictures are then no part of a local version.
    is_folder: bool = False  # of local data
    base: "Pin | None" = None  # of a PEFT adapter, which `merge` turns into a checkpoint
    # Its weights are quantized, and stages read the float copy that `merge` writes for that role.
    float_copy: Literal["model", "teacher"] | None = None


OFF = Pin("off")
_HUB_SECONDS = 10
_PLACES = ".places.json"
_PARTS = re.compile(r"(?<=\.py):")
LICENCE = re.compile(
    r"(licen[cs]e|notice|copying|use_policy)([-_.](model|code|weights|apache|mit))?(\.(txt|md|rst))?",
    re.IGNORECASE,
)
_DESCRIPTIVE = re.compile(rf"{LICENCE.pattern}|readme.*|.*\.(md|png|jpe?g|svg|gif|pdf)", re.I)
ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ["config.json", ADAPTER_CONFIG]
# Many repositories also hold the weights in other layouts.
_COPIES = ["onnx/*", "openvino/*", "original/*", "runs/*", "consolidated*"]


def write(path: Path, pin: Pin) -> None:
    """Stores one pin."""
    write_all(path, [pin])


def write_all(path: Path, blend: list[Pin]) -> None:
    """Stores the pins of a blend of sources.

    Stages depend on `path`, which knows a local input by its content alone. Where that lies on this
    machine goes into a file beside it.
    """
    for file, described in ((path, _by_content), (_places(path), asdict)):
        records = list(map(described, blend))
        artifacts.write_record(file, **(records[0] if len(records) == 1 else {"blend": records}))


def _by_content(pin: Pin) -> dict[str, Any]:
    fields = asdict(pin) | {"base": pin.base and _by_content(pin.base)}
    return fields | {"name": kind_of_file(pin)} if pin.kind == "local" else fields


def kind_of_file(pin: Pin) -> str:
    """Returns all of its name that can change how a local input is read."""
    is_file = not pin.is_model and not pin.is_folder
    return "".join(Path(pin.name.lower()).suffixes[-2:]) * is_file


def _places(path: Path) -> Path:
    return path.with_suffix(_PLACES)


def read(path: Path) -> Pin:
    """Returns the pin that `write` stored."""
    return _read(path)[0]


def read_all(path: Path) -> list[Pin]:
    """Returns the pins that `write_all` or `write` stored, and then any adapter's base."""
    return with_bases([_read(path)])


def stored() -> dict[str, list[Pin]]:
    """Returns all that `resolve` has pinned, by the names of the files."""
    files = sorted(paths.PINS.glob(f"*{_PLACES}"))
    names = (f"{file.name.removesuffix(_PLACES)}.json" for file in files)
    return {name: _read(paths.PINS / name) for name in names}


def _read(path: Path) -> list[Pin]:
    record = artifacts.read_record(next(filter(Path.exists, [_places(path)]), path))
    return list(map(parsed, record.get("blend", [record])))


def parsed(fields: dict[str, Any]) -> Pin:
    """Returns the pin of which `asdict` gave these fields."""
    return replace(Pin(**fields), base=Pin(**fields["base"]) if fields.get("base") else None)


def with_bases(blends: Iterable[list[Pin]]) -> list[Pin]:
    """Returns all these pins, and then any adapter's base."""
    pinned = [pin for blend in blends for pin in blend]
    return pinned + [pin.base for pin in pinned if pin.base]


def local(blends: Iterable[list[Pin]]) -> list[Pin]:
    """Returns the pins of local inputs among them, one for each name."""
    return list({pin.name: pin for pin in with_bases(blends) if pin.kind == "local"}.values())


def leaves(value: Any, position: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields each plain value within a parameter, with its position. Any may name an input."""
    if isinstance(value, str):  # as in FILE.py:FUNCTION
        yield from (((*position, n), part) for n, part in enumerate(_PARTS.split(value)))
    elif isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*position, key))
    else:
        yield position, json.dumps(value).encode()  # which no text equals


def without_places(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters with the version of each local input in place of its path."""
    versions = {pin.name: pin.version for pin in local(stored().values())}

    def unplaced(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: unplaced(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(unplaced, value))
        if not isinstance(value, str):
            return value
        return ":".join(versions.get(part, part) for part in _PARTS.split(value))

    return {name: unplaced(value) for name, value in values.items()}


def may_run_code() -> bool:
    """Whether the user has allowed the models' own code, in `runtime.trust_remote_code`."""
    return paths.MODEL_PIN.exists() and read(paths.MODEL_PIN).remote_code


def digest(pin: Pin) -> str:
    """Returns the version that a local pin's file or folder has now."""
    return digests.of(paths.locate(pin.name), _DESCRIPTIVE if pin.is_model else None)


def listing(pin: Pin) -> dict[str, str]:
    """Returns the digest of each file that counts for that version."""
    return digests.listing(paths.locate(pin.name), _DESCRIPTIVE if pin.is_model else None)


def fetch(pin: Pin) -> Path:
    """Returns the pinned file or model folder on this machine, downloading it if need be."""
    if pin.base or pin.float_copy or pin.kind == "local" or _has_weights(_folder(pin)):
        return _folder(pin)
    fetch_tokenizer(pin)  # The weights come last, so that they show the rest to be whole.
    if not _has_weights(_download(pin, ["*.safetensors"])):
        _download(pin, ["pytorch_model*.bin"])
    return _folder(pin)


def is_adapter(pin: Pin) -> bool:
    """Whether it is a PEFT adapter, with or without a config.json.

    Whole weights beside a local one may hold it already, so `preflight` has the user choose.
    """
    folder = fetch_config(pin)
    return (folder / ADAPTER_CONFIG).exists() and not (pin.kind == "local" and _has_weights(folder))


def is_quantized(pin: Pin) -> bool:
    """Whether the model's config says so. `preflight` refuses a config that cannot be read."""
    try:
        config = json.loads((fetch_config(pin) / "config.json").read_bytes())
        sections = config, config.get("text_config") or {}
        return any(section.get("quantization_config") for section in sections)
    except (FileNotFoundError, ValueError, AttributeError):
        return False


def with_float_copy(pin: Pin, role: Literal["model", "teacher"]) -> Pin:
    """Returns the pin, which leads to a float copy if the model is quantized."""
    return replace(pin, float_copy=role) if not pin.base and is_quantized(pin) else pin


def as_stored(pin: Pin) -> Pin:
    """Returns the pin of the model's own files."""
    return replace(pin, float_copy=None)


def fetch_adapter(pin: Pin) -> Path:
    """Returns the folder of the adapter itself, with the tokenizer that was saved beside it."""
    wanted = ["adapter_model.*", "*.json", "*.txt", "*.model", "*.jinja"]
    return _download(replace(pin, base=None), wanted, lambda folder: any(folder.glob(wanted[0])))


def fetch_config(pin: Pin) -> Path:
    """Returns a folder with the model's config, without downloading its weights."""
    if pin.remote_code:
        return fetch_tokenizer(pin)
    is_there = any((_folder(pin) / name).exists() for name in _CONFIGS)
    return _folder(pin) if is_there else _download(pin, _CONFIGS)


def fetch_tokenizer(pin: Pin) -> Path:
    """Returns a folder with the model's tokenizer and configs, without downloading its weights."""
    code = ["*.py", "*.tiktoken"] if pin.remote_code else []
    return _download(pin, ["*.json", "*.txt", "*.model", "*.jinja", *code], _has_weights)


def notices(pin: Pin) -> list[Path]:
    """Returns the model's card and licence files, as far as they can be had."""
    folder = _folder(pin := pin.base or as_stored(pin))
    if not (folder / "README.md").exists():
        _download(pin, ["LICEN[CS]E*", "NOTICE*", "COPYING*", "USE_POLICY*"], Path.exists)
        _download(pin, ["README.md"], Path.exists)
    files = sorted(file for file in folder.glob("*") if file.is_file())
    return [f for f in files if f.name.lower() == "readme.md" or LICENCE.fullmatch(f.name)]


def copy_notices(pin: Pin, folder: Path) -> None:
    """Stores them as an artifact, so that a machine without the model can write its cards."""
    artifacts.clear(folder)
    for file in notices(pin):
        shutil.copyfile(file, folder / file.name)
    artifacts.write_manifest(folder)


def _folder(pin: Pin) -> Path:
    if pin.base or pin.float_copy:
        return paths.MERGED / "teacher" if pin.float_copy == "teacher" else paths.MERGED
    if pin.kind == "local":
        if not (path := paths.locate(pin.name)).exists():
            raise UserError(
                f"{pin.name} is not on this machine, and this stage needs it. Run `dvc pull` for "
                "the stage's results, or put it there."
            )
        return path
    from huggingface_hub import constants, file_download

    repository = file_download.repo_folder_name(repo_id=pin.name, repo_type="model")
    return Path(constants.HF_HUB_CACHE, repository, "snapshots", pin.version)


def _has_weights(folder: Path) -> bool:
    for name in ("model.safetensors", "pytorch_model.bin"):
        shards = {name}
        if (index := folder / f"{name}.index.json").exists():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
        if all((folder / shard).exists() for shard in shards):
            return True
    return False


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _download(pin: Pin, patterns: list[str], will_do: Callable[[Path], bool] | None = None) -> Path:
    """Downloads what the cache lacks. Without the hub, it takes the cache if that `will_do`.

    `snapshot_download` would return whatever the cache holds whenever the hub fails.
    """
    if pin.base or pin.float_copy or pin.kind == "local":
        return _folder(pin)
    import httpx
    from huggingface_hub import HfApi, hf_hub_download
    from tqdm.contrib.concurrent import thread_map

    try:
        listed = HfApi().repo_info(pin.name, revision=pin.version, timeout=_HUB_SECONDS)
        names = (file.rfilename for file in getattr(listed, "siblings", None) or ())
        wanted = [
            name for name in names if _matches(name, patterns) and not _matches(name, _COPIES)
        ]
        download = partial(hf_hub_download, pin.name, revision=pin.version)
        thread_map(download, wanted, max_workers=8, disable=True)
    except (OSError, httpx.HTTPError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        if not (will_do and will_do(_folder(pin))):
            raise UserError(
                f"cannot download {pin.name} at {pin.version} ({first_line(error)}). Check the "
                "connection; for a gated model, accept its terms and run `hf auth login`."
            ) from error
    return _folder(pin)
