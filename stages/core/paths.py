"""Where the pipeline keeps things, relative to the folder that holds dvc.yaml."""

import filecmp
import os
from pathlib import Path
from typing import Any

from stages.core.errors import UserError

ROOT = Path(__file__).resolve().parents[2]  # the folder that holds `stages`
PARAMS = Path("params.yaml")

PINS = Path("out/pins")
MODEL_PIN = Path("out/pins/model.json")
TEACHER_PIN = Path("out/pins/teacher.json")
DATA_PIN = Path("out/pins/data.json")
TEST_PIN = Path("out/pins/test.json")
WWB_PROMPTS_PIN = Path("out/pins/wwb_prompts.json")
WWB_ENCODER_PIN = Path("out/pins/wwb_encoder.json")
SELECTION_PROMPTS_PIN = Path("out/pins/selection_prompts.json")
SELECTION_ENCODER_PIN = Path("out/pins/selection_encoder.json")
LM_EVAL_PIN = Path("out/pins/lm_eval.json")
NOTICES_PIN = Path("out/pins/notices.json")
SCORER_PIN = Path("out/pins/scorer.json")
KEYS = Path("out/keys")
PROVENANCE = Path("out/keys/provenance.json")

MERGED = Path("out/merged")
PREFLIGHT = Path("out/preflight")
NOTICES = Path("out/notices")
CORPUS = Path("out/corpus")
TOKENS = Path("out/tokens")
TEACHER = Path("out/teacher")
TEACHER_TEST = Path("out/teacher_test")
REFERENCES = Path("out/references")
SELECTION = Path("out/selection")
KINDS = Path("out/kinds")
ORIGINAL_EVALUATION = Path("out/original_evaluation")
ADAPTER = Path("out/adapter")
ROTATION = Path("out/rotation")
FLOAT_EXPORT = Path("out/float_export")
FLOAT_EVALUATION = Path("out/float_evaluation")
CALIBRATION = Path("out/calibration")
SENSITIVITY = Path("out/sensitivity")

# Each of these has a folder for each entry of `export.formats`.
PREPARED = Path("out/prepared")
COMPRESSED = Path("out/compressed")
INITIAL_EXPORTS = Path("out/initial_exports")
INITIAL_SCORES = Path("out/initial_scores")
TUNED = Path("out/tuned")
EXPORTS = Path("out/exports")
SCORES = Path("out/scores")
LM_EVAL = Path("out/lm_eval")
SIZES = "sizes.json"  # among what is prepared
DETAILS = "details.json"  # among scores: those of each prompt and sequence
INITIAL_DETAILS = "initial_details.json"  # there too: the same before `finetune`
REPLIES = "replies.json"  # there too: the model's replies to the held-out requests
REQUESTS = "requests.json"  # beside the tokens

# What users take away.
MODEL = Path("out/model")
FLOAT_MODEL = Path("out/float_model")
GGUF = Path("out/gguf")
GGUF_CODES = Path("out/gguf_codes")
COMPRESSED_TENSORS = Path("out/compressed_tensors")
NVFP4 = Path("out/nvfp4")
NVFP4A16 = Path("out/nvfp4a16")
FP8 = Path("out/fp8")
REPORT = Path("out/report.html")
REPLIES_TABLE = Path("out/replies.csv")

EVAL_METRICS = Path("metrics/eval.json")
VERDICT = Path("metrics/verdict.json")
SPEED_METRICS = Path("metrics/speed.json")
LM_EVAL_METRICS = Path("metrics/lm_eval.json")
LOSS_CURVE = Path("metrics/loss.csv")
VALIDATION_CURVE = Path("metrics/validation.csv")

CALIBRATION_TEXTS = Path("stages/core/texts/calibration.jsonl")
TEST_TEXTS = Path("stages/core/texts/test.jsonl")
TEMPLATES = Path("stages/core/templates")

# Of the embedding pipeline alone.
CASES_PIN = Path("out/pins/cases.json")
CASES_PLACES = Path("out/pins/cases.places.json")  # The cases name their images by path.
CASES = Path("out/cases")
INTERIM_CASES = Path("out/interim_cases")
PROMPTER = Path("out/prompter")
TUNED_MODEL = Path("out/tuned_model")
INITIAL_EVALUATION = Path("out/initial_evaluation")
EVALUATION = Path("out/evaluation")
ADAPTER_EVALUATION = Path("out/adapter_evaluation")

EMBEDDING_CARD_TEMPLATE = Path("stages/core/templates/embedding_card.md")
EMBEDDING_REPORT_TEMPLATE = Path("stages/core/templates/embedding_report.html")


def workspace() -> Path:
    """Returns the user's own checkout, also while `dvc exp run --temp` works in a copy."""
    return Path(os.environ.get("DVC_ROOT", "."))


def checkpoints() -> Path:
    """Returns the folder of unfinished work. It is no output, which DVC would delete."""
    return workspace() / "out/checkpoints"


def scratch() -> Path:
    """Returns a folder for files with no name. That of temporary files may lie in memory."""
    (folder := workspace() / "out").mkdir(exist_ok=True)
    return folder


def shareable(value: Any) -> Any:
    """Returns `value` with each path of this machine cut down to its last part."""
    if isinstance(value, dict):
        return {key: shareable(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [shareable(inner) for inner in value]
    if not isinstance(value, str) or "/" not in value:
        return value
    places = Path(value), workspace() / value
    # Unlike Path's own, this `exists` takes text that is too long to be a name.
    local = value.startswith(("/", "~", "./", "../")) or any(map(os.path.exists, places))
    return Path(value).name if local else value


def locate(name: str) -> Path:
    """Finds a path from the parameters. An experiment's copy lacks untracked and outside files."""
    path = Path(name).expanduser()
    original = workspace() / path
    if not path.exists():
        return original
    if not path.is_dir() or not original.is_dir() or original.samefile(path):
        return path
    copied = [str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()]
    if len(filecmp.cmpfiles(path, original, copied)[0]) == len(copied):
        return original
    names = (file.relative_to(original) for file in original.rglob("[!.]*"))
    lacking = (name for name in names if not (path / name).exists())
    if file := next(lacking, None):
        raise UserError(
            f"{name} has changed since this experiment was queued, and git holds only a part of "
            f"it: {file.name} is not tracked. Queue it again, or `git add` the whole folder first."
        )
    return path
