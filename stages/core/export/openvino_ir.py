"""Writes a model as OpenVINO IR."""

import logging
import math
import warnings
from pathlib import Path
from unittest import mock

import openvino
import transformers
from optimum.exporters.openvino import convert
from optimum.exporters.tasks import TasksManager
from optimum.intel import OVConfig
from optimum.intel.utils.import_utils import is_transformers_version
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stages.core.base import pins
from stages.core.base.errors import UserError
from stages.core.quant import fq_lora
from stages.core.quant.artifact import Compressed, apply_weights, scale_inputs


def packed(model: PreTrainedModel, compressed: Compressed) -> PreTrainedModel:
    """Turn the float `model` into the student with integer weights, ready to export."""
    apply_weights(model, {name: weight.float() for name, weight in compressed.weights.items()})
    scale_inputs(model, compressed.input_scales)
    return fq_lora.pack(model, compressed.quantizers) if compressed.quantizers else model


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
    folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, half: bool = False
) -> None:
    """With `half`, float weights are stored in fp16."""
    model.config.use_cache = model.generation_config.use_cache = True
    logging.getLogger("optimum").setLevel(logging.ERROR)
    with (
        warnings.catch_warnings(action="ignore"),  # The tracer warns of every branch on a shape.
        # It would trace the model a second time as a check. The IR's logits are checked instead.
        mock.patch.object(convert, "allow_skip_tracing_check", return_value=True),
    ):
        convert.export_from_model(
            model,
            folder,
            task=_TASK,
            ov_config=OVConfig(dtype="fp16") if half else None,
            trust_remote_code=pins.may_run_code(),
        )
    tokenizer.save_pretrained(folder)
    convert.export_tokenizer(tokenizer, folder, task=_TASK)
    # The exporter passes over a tokenizer that it cannot convert.
    if not all((folder / f"openvino_{part}.xml").exists() for part in ("tokenizer", "detokenizer")):
        raise UserError(
            f"openvino-tokenizers cannot convert this {type(tokenizer).__name__}, so OpenVINO "
            "GenAI could not open the model. Give the model a tokenizer.json, or choose another."
        )


def four_bit_elements(folder: Path) -> int:
    """Returns how many numbers the IR stores in 4 bits."""
    graph = openvino.Core().read_model(folder / "openvino_model.xml")
    return sum(
        math.prod(node.get_output_shape(0))
        for node in graph.get_ops()
        if node.get_type_name() == "Constant"
        and node.get_element_type() in (openvino.Type.u4, openvino.Type.i4)
    )


def size_bytes(folder: Path) -> int:
    """Returns the size of the IR's weights."""
    return (folder / "openvino_model.bin").stat().st_size
