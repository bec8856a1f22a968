"""Traces a torch model into OpenVINO IR, through optimum-intel."""

import copy
import logging
import warnings
from pathlib import Path

import numpy as np
import openvino
from openvino import opset13
from openvino_tokenizers.tokenizer_pipeline import RegexSplitStep
from optimum.exporters.openvino import convert, utils
from tokenizers import decoders
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stages.core.errors import UserError
from stages.core.formats.openvino import families, ir
from stages.core.model import loading
from stages.core.pipeline import pins

_MERGED_DIGITS = RegexSplitStep.byte_level_splitter(individual_digits=True).split_pattern.encode()


def write(
    folder: Path,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    in_16_bits: bool = False,
    checkpoint: Path | None = None,
) -> None:
    """Writes the IR of the model and of its tokenizer.

    With `in_16_bits`, the model's matrices are in 16 bits already, and are neither widened nor
    multiplied while it is traced. A multimodal model gets the processors in `checkpoint`.
    """
    model.config.use_cache = model.generation_config.use_cache = True
    processors = None
    if sees := loading.is_multimodal(model.config):
        processors = utils.load_preprocessors(str(checkpoint), model_type=model.config.model_type)
    logging.getLogger("optimum").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The tracer warns of every branch on a shape.
        convert.export_from_model(
            model,
            folder,
            task=families.IMAGES if sees else families.TEXT,
            preprocessors=processors,
            patch_16bit_model=in_16_bits,
            trust_remote_code=pins.may_run_code(),
        )
    write_tokenizer(folder, tokenizer)


def write_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Writes the tokenizer's own files, and the IRs of it and of its detokenizer."""
    tokenizer.save_pretrained(folder)
    convert.export_tokenizer(_with_known_decoder(tokenizer), folder, task=families.TEXT)
    # The exporter passes over a tokenizer that it cannot convert.
    if not all((folder / f"openvino_{part}.xml").exists() for part in ("tokenizer", "detokenizer")):
        raise UserError(
            f"openvino-tokenizers cannot convert this {type(tokenizer).__name__}, so OpenVINO "
            "GenAI could not open the model. Give the model a tokenizer.json, or choose another."
        )
    _mend_digit_splitting(folder / "openvino_tokenizer.xml")


def _with_known_decoder(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Spells out a Metaspace decoder, which the converter passes over, leaving signs for spaces."""
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    if not isinstance(decoder, decoders.Metaspace):
        return tokenizer
    steps = [decoders.Replace(decoder.replacement, " "), decoders.Fuse()]
    steps += [decoders.Strip(" ", left=1)] * (decoder.prepend_scheme != "never")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _mend_digit_splitting(file: Path) -> None:
    """Keeps white space before a digit whole, in a tokenizer that splits digits off first.

    The converter merges that step with the next into one pattern, which splits such white space.
    """
    graph = openvino.Core().read_model(file)
    for node in (op for op in graph.get_ops() if op.get_type_name() == "RegexSplit"):
        port = node.input(node.get_input_size() - 1)
        if (pattern := port.get_source_output().get_node().data.tobytes()) == _MERGED_DIGITS:
            mended = pattern.replace(rb"(?!\S)", rb"(?![^\s\p{N}])")
            port.replace_source_output(
                opset13.constant(np.frombuffer(mended, np.uint8).copy()).output(0)
            )
            ir.save_over(graph, file)
