"""The other ways to a 4-bit model. Each turns a checkpoint and windows of text into one."""

from functools import partial
from pathlib import Path

import nncf
import numpy as np
import torch
from optimum.intel import OVModelForCausalLM
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks import stock
from stages.core.data import tokenization
from stages.core.formats.openvino import runtime
from stages.core.model import devices, loading
from stages.core.pipeline.settings import Params

_STOCK_LR, _STOCK_MICROBATCH = 1e-4, 4
_AUTO_ROUND = {"iters": 200, "batch_size": 4}


def auto_round(checkpoint: Path, windows: Tensor, p: Params, bf16: bool = False) -> PreTrainedModel:
    """It leaves the embeddings and head in float."""
    from auto_round import AutoRound

    device = devices.placement(p.runtime).device
    model, _ = AutoRound(
        loading.load(checkpoint),
        tokenization.load_tokenizer(checkpoint),
        bits=4,
        group_size=p.compress.group_size,
        sym=p.compress.mode == "int4_sym",
        dataset=list(windows.split(1)),
        nsamples=len(windows),
        seqlen=windows.shape[1],
        device_map=str(device),
        amp=bf16 or device.type == "cuda",  # bf16 is many times slower on a CPU that lacks it
        low_cpu_mem_usage=False,
        **_AUTO_ROUND,
    ).quantize()
    return model.to(device, torch.float32)


auto_round_in_bf16 = partial(auto_round, bf16=True)


def nncf_on_ir(float_export: Path, windows: Tensor, p: Params) -> OVModelForCausalLM:
    """AWQ, scale estimation and GPTQ, which NNCF offers together only for an OpenVINO model."""
    model = runtime.compiled(float_export, runtime.EXACT)
    inputs = [
        {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "position_ids": np.arange(tokens.shape[1])[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        for tokens in windows.numpy()[:, None]
    ]
    inputs = [{k: v for k, v in fed.items() if k in model.input_names} for fed in inputs]
    model.clear_requests()
    model.model = nncf.compress_weights(
        model.model,
        mode=nncf.CompressWeightsMode(p.compress.mode),
        group_size=p.compress.group_size,
        dataset=nncf.Dataset(inputs),
        subset_size=len(inputs),
        awq=True,
        scale_estimation=True,
        gptq=True,
    )
    return model


def stock_loop(checkpoint: Path, windows: Tensor, p: Params) -> PreTrainedModel:
    """One epoch of NNCF's tuning recipe from plain rounding. Its adapters are fp32 on a CPU."""
    where = devices.placement(p.runtime)
    model = loading.load(checkpoint, where)
    micro = windows.to(where.device).split(_STOCK_MICROBATCH)
    pairs = [(t, model.base_model(t, use_cache=False).last_hidden_state) for t in micro]
    tuned = stock.compress(model, micro[0], p.compress, fp32_adapters=where.device.type == "cpu")
    optimizer = stock.make_optimizer(tuned, _STOCK_LR)
    per_step = p.finetune.batch_size // _STOCK_MICROBATCH
    for start in range(0, len(pairs), per_step):
        stock.accumulate(model, pairs[start : start + per_step])
        optimizer.step()
        optimizer.zero_grad()
    return model
