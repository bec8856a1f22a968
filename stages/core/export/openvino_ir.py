"""Traces a torch model into OpenVINO IR, through optimum-intel."""

import logging
import warnings
from pathlib import Path

import transformers
from optimum.exporters.openvino import convert
from optimum.exporters.tasks import TasksManager
from optimum.intel import OVConfig
from optimum.intel.utils.import_utils import is_transformers_version
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stages.core.base import pins
from stages.core.base.errors import UserError

_TASK = "text-generation-with-past"


def require_exportable(model_type: str) -> None:
    """Refuses an architecture that the installed optimum-intel and Transformers cannot export."""
    try:
        constructor = TasksManager.get_exporter_config_constructor(
            "openvino", task=_TASK, model_type=model_type, library_name="transformers"
        )
    except (KeyError, ValueError) as error:
        raise UserError(
            f"the installed optimum-intel cannot export {model_type} models for text generation. "
            "Choose an architecture that it supports, such as Llama, Qwen or Mistral, "
            "or install a newer optimum-intel."
        ) from error
    for attribute, outside, bound in [("MIN", "<", "at least"), ("MAX", ">", "at most")]:
        limit = getattr(constructor.func, f"{attribute}_TRANSFORMERS_VERSION", None)
        if limit is not None and is_transformers_version(outside, str(limit)):
            raise UserError(
                f"optimum-intel exports {model_type} models only with Transformers {bound} "
                f"{limit}, and {transformers.__version__} is installed. Install such a version, "
                "or choose another model."
            )


def write(
    folder: Path,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    half: bool = False,
    in_16_bits: bool = False,
) -> None:
    """Writes the IR of the model and of its tokenizer.

    With `half`, fp32 weights are stored in fp16. With `in_16_bits`, the model's matrices are in 16
    bits already, and are neither widened nor multiplied while it is traced.
    """
    model.config.use_cache = model.generation_config.use_cache = True
    logging.getLogger("optimum").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The tracer warns of every branch on a shape.
        convert.export_from_model(
            model,
            folder,
            task=_TASK,
            ov_config=OVConfig(dtype="fp16") if half else None,
            patch_16bit_model=in_16_bits,
            trust_remote_code=pins.may_run_code(),
        )
    write_tokenizer(folder, tokenizer)


def write_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Writes the tokenizer's own files, and the IRs of it and of its detokenizer."""
    tokenizer.save_pretrained(folder)
    convert.export_tokenizer(tokenizer, folder, task=_TASK)
    # The exporter passes over a tokenizer that it cannot convert.
    if not all((folder / f"openvino_{part}.xml").exists() for part in ("tokenizer", "detokenizer")):
        raise UserError(
            f"openvino-tokenizers cannot convert this {type(tokenizer).__name__}, so OpenVINO "
            "GenAI could not open the model. Give the model a tokenizer.json, or choose another."
        )
