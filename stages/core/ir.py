"""Everything that is asked of OpenVINO: writing a model as IR, and running it."""

import logging
import math
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import openvino
import torch
import transformers
from numpy.typing import NDArray
from optimum.exporters.openvino import convert
from optimum.exporters.tasks import TasksManager
from optimum.intel import OVConfig, OVModelForCausalLM
from optimum.intel.utils.import_utils import is_transformers_version
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stages.core import pins
from stages.core.errors import UserError
from stages.core.schema import Evaluate

_TASK = "text-generation-with-past"
EXACT = Evaluate(kv_cache_precision="f32", dynamic_quantization_group_size=0)


def require_exportable(model_type: str) -> None:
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


def load(folder: Path, settings: Evaluate) -> OVModelForCausalLM:
    """On the CPU and in fp32, so that scores do not depend on the processor's bf16 support."""
    config = {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": settings.kv_cache_precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(settings.dynamic_quantization_group_size),
        "CACHE_DIR": "",
    }
    return OVModelForCausalLM.from_pretrained(
        folder, ov_config=config, load_in_8bit=False, trust_remote_code=pins.may_run_code()
    )


def logits(model: OVModelForCausalLM, tokens: Tensor) -> Tensor:
    """[length, vocabulary] for one sequence, [1, length]."""
    # A first call attends to exact keys and values. Only later ones read theirs from the cache.
    lossy = model.ov_config["KV_CACHE_PRECISION"] in ("u8", "u4") and tokens.shape[1] > 1
    past, done, found = None, 0, []
    for part in tokens.tensor_split([1] if lossy else [], dim=1):
        done += part.shape[1]
        mask = torch.ones_like(tokens[:, :done])
        output = model(input_ids=part, attention_mask=mask, past_key_values=past)
        past = output.past_key_values
        found.append(torch.as_tensor(output.logits[0]).float())
    return torch.cat(found)


def four_bit_elements(folder: Path) -> int:
    """How many numbers the IR stores in 4 bits."""
    graph = openvino.Core().read_model(folder / "openvino_model.xml")
    return sum(
        math.prod(node.get_output_shape(0))
        for node in graph.get_ops()
        if node.get_type_name() == "Constant"
        and node.get_element_type() in (openvino.Type.u4, openvino.Type.i4)
    )


def size_bytes(folder: Path) -> int:
    return (folder / "openvino_model.bin").stat().st_size


def processor() -> str:
    return str(openvino.Core().get_property("CPU", "FULL_DEVICE_NAME")).strip()


def timed(
    folder: Path, prompt: NDArray[np.int64], new_tokens: int, runs: int
) -> list[tuple[float, float]]:
    """For each run in GenAI, the milliseconds to the first token, and for each later one."""
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(folder, "CPU")
    settings = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
    found = []
    for run in range(runs):  # GenAI would recall a prompt that it has seen.
        tokens = openvino.Tensor(np.roll(prompt, run, axis=1))
        measured = pipeline.generate(tokens, settings).perf_metrics
        found.append((measured.get_ttft().mean, measured.get_tpot().mean))
    return found
