model: HuggingFaceTB/SmolLM2-135M-Instruct  # hub id or folder of a float causal language model
lr: 4.0e-4  # peak learning rate of adapters or weights; with frozen codes, of the norms and biases
seed: 0  # for the training data, the adapters' start and the order of batches

runtime:
  device: auto  # auto | cpu | cuda; auto takes a GPU if there is one
  dtype: auto  # auto | bf16 | fp32; auto is bf16 on a GPU that has it, else fp32
  trust_remote_code: false  # let the Python files in the model's own repository run

data:
  source: self  # self (the model answers data.prompts) | file | folder | hub id | a list of these
  samples: auto  # training sequences, at most; auto: all for sft, else what calibration and tuning need
  seqlen: auto  # tokens in a sequence, at most; auto: whole conversations, and windows that suit the model
  mix: auto  # share of the calibration that is the built-in mix; 0 for data.source alone
  test: null  # your own held-out file or folder; a folder's test split is found by itself
  validation_samples: auto  # held-out sequences that choose the best epoch, at most; auto: 16 to 32, more short chats
  test_samples: auto  # held-out sequences behind the reported scores, at most; auto: 32 to 64, more short chats
  split_seed: 0  # chooses the held-out sequences; keep it fixed to compare runs
  config: null  # hub data set: its configuration, if it has several
  split: train  # hub data set or folder: the split to train on
  format: auto  # auto | text | messages | conversations | question | instruction | prompt
  column: text  # instead, your own column of text or messages, or two: [user, assistant]
  prompts: data/train_prompts.txt  # self: the prompts, one on each line
  prose_share: 0.25  # self: share of the training sequences that are free prose, not answers
  temperature: 0.8  # self: sampling temperature
  batch_size: auto  # self: prompts answered at once; auto: as many as fit

chat:
  system: null  # a system prompt for tuning, scoring and every export; null: that of all your chats
  options: {}  # passed to the chat template, such as {enable_thinking: false}
  date: '2026-01-01'  # in quotes: the day that the template sees in a run; the export has the real one

teacher:
  model: null  # hub id or folder of a model with the same vocabulary; empty: `model` teaches itself
  batch_size: auto  # sequences in one forward pass; auto: as many as fit
  sharding: auto  # ddp (a copy in each process) | fsdp (one, spread) | auto (spread if too big)

rotate:  # all but the method are for learned alone
  method: none  # none | hadamard (random) | learned (SpinQuant); see docs/compression.md
  weight_bits: 4  # simulated while learning; 16 leaves them unrounded
  activation_bits: 16  # the same for the inputs of linear layers
  kv_bits: 16  # the same for the KV cache
  steps: 64  # optimizer steps
  lr: 1.0e-3  # peak learning rate, in radians
  batch_size: 8  # sequences per optimizer step, over all processes
  microbatch_size: auto  # sequences per forward pass; auto: as many as fit
  gradient_checkpointing: auto  # recompute activations, to save memory; auto: if they do not fit
  checkpoint_seconds: 300.0  # between checkpoints, besides one at each epoch; 0 for those alone

compress:
  mode: int4_asym  # int4_asym | int4_sym | int8 | none (the model stays in float)
  group_size: 64  # weights that share a scale; -1 for a whole row
  size_mb: null  # the most that the export's weights may take; a mix of precisions fills it
  embedding_bits: 8  # 8 | 4 | auto (as size_mb prefers), for the embeddings and the head
  keep_8bit: []  # glob patterns on the names of weights that get 8 bits, such as ['*.down_proj']
  fused_alike: false  # one scheme for layers that share an input; always so for compressed-tensors
  init: gptq  # gptq | awq (NNCF's AWQ with scale estimation) | rtn (plain rounding)
  lora_rank: 64  # rank of the adapters; narrower layers get their own width
  calibration_samples: auto  # gptq, awq: windows to calibrate on; auto follows the model's width
  device: auto  # auto (runtime.device) | cpu: round there, if one block is too much for the GPU

finetune:
  objective: distill  # distill (KL divergence from the teacher) | sft (cross-entropy on the data)
  temperature: 1.0  # distill: softens both distributions; the KL is multiplied by its square
  ce_weight: 0.0  # distill: the share of the loss that is cross-entropy on the data instead
  trainable: adapters  # adapters (LoRA, scales and norms) | full (every weight; try lr 1e-5)
  absorb: auto  # quantizer (learn through the rounding) | reround (learn in float, then GPTQ) | auto
  epochs: auto  # passes over the data, or 0; auto: while the validation loss falls, for 10 cycles at most
  skip_calibrated: auto  # self-distillation after gptq: tune only on what calibration did not see; auto: from 4 bits
  batch_size: 8  # sequences per optimizer step, over all processes
  microbatch_size: auto  # sequences per forward pass; auto: as many as fit; the gradient is the same
  frozen_share: auto  # last share of the steps, with the 4-bit codes frozen; auto: see docs/training.md
  scale_lr: 2.0e-4  # peak learning rate of the scales, as a share of their size
  warmup: 0.1  # share of the steps over which the rates rise
  schedule: linear  # linear | cosine | constant: how the rates fall afterwards
  weight_decay: 0.0  # AdamW's decay, on adapters and matrices only
  max_grad_norm: 1.0  # gradients are clipped to this norm; 0 for no clipping
  gradient_checkpointing: auto  # recompute activations, to save memory; auto: if they do not fit
  checkpoint_seconds: 300.0  # between checkpoints, besides one at each epoch; 0 for those alone
  select_by: loss  # loss | similarity: what makes a validated state the best
  processes: auto  # auto (one for each GPU) | N; `teacher` and `rotate` use as many
  sharding: ddp  # ddp (each process holds the whole model) | fsdp (each holds a part)

selection:  # used only with finetune.select_by: similarity
  prompts: data/selection_prompts.txt  # must share no prompt with wwb.prompts
  samples: 64  # how many of them, from the top
  max_new_tokens: 64  # length of an answer, at most
  batch_size: auto  # prompts answered at once; auto: as many as fit
  similarity_model: sentence-transformers/all-mpnet-base-v2  # hub id or folder; embeds answers

wwb:
  prompts: data/eval_prompts.txt  # text with one on each line, CSV, JSON Lines or YAML
  samples: 48  # how many of them, from the top; 0 leaves the answers out
  max_new_tokens: auto  # length of an answer, at most; auto is 128 for a small model and 512 for a large one
  batch_size: auto  # prompts answered at once; auto: as many as fit
  similarity_model: sentence-transformers/all-mpnet-base-v2  # hub id or folder; embeds answers
  engine: builtin  # builtin | whowhatbench (that package, if you have installed it)

task:  # how the replies are scored after sft on conversations (docs/evaluation.md)
  scorer: auto  # auto suits labels, JSON, tool calls and free text; or FILE.py:FUNCTION of your own

export:
  formats: [openvino]  # each is rounded, tuned and judged: openvino | gguf | compressed-tensors | nvfp4, and more
  device: cpu  # cpu | gpu | npu: where OpenVINO will run it; a scheme that the device lacks is refused
  max_token_mismatch: 0.0  # share of the validation texts that OpenVINO's tokenizer may split otherwise

evaluate:
  kv_cache_precision: u8  # f32 | f16 | u8 | u4: OpenVINO's KV cache while scoring; u8 is GenAI's default
  dynamic_quantization_group_size: 32  # OpenVINO's 8-bit activations; 32 is GenAI's default, and 0 is off

gates:  # the verdict; auto suits the objective (docs/evaluation.md), and null switches one off
  max_kl: auto  # auto: 0.10 at 4 bits; after sft, from the float model; with a teacher, the original's
  max_worst_kl: auto  # on the kind of text that fares worst; auto: 0.20 at 4 bits; from any tuned float model
  min_top1: auto  # auto: 0.83 at 4 bits, unless there is another teacher; after sft, with the float model
  min_similarity: auto  # auto: 0.75 at 4 bits, if the model teaches itself
  max_runaway: auto  # answers that loop or fail to stop, unlike the original's; auto: 0.20, if it teaches itself
  max_runtime_kl: auto  # openvino: between the export in its runtime and its weights in torch; auto: 0.02
  max_size_mb: auto  # auto: compress.size_mb for the formats that it bounds, and the size in a name like gguf-95
  max_loss_increase: auto  # held-out loss less the original's; auto: 0 after sft
  min_task_score: auto  # after sft on conversations; auto: above guessing and the original, near the float model
  min_exact_match: auto  # the share of replies that are the expected one; auto leaves that to min_task_score
  min_gain_kept: auto  # the share of tuning's gain in float that survives the rounding; auto: 0.5
  preset: auto  # auto | qat | benchmark: whose limits auto stands for, as long as the model teaches itself

speed:  # tokens per second and time to first token, in metrics/speed.json
  enabled: true  # false skips the timing
  prompt_tokens: 128  # length of the prompt
  new_tokens: 32  # tokens generated in each run
  runs: 3  # timed runs, after one to warm up

lm_eval:  # lm-evaluation-harness on the export, in metrics/lm_eval.json; needs the lm-eval extra
  tasks: []  # such as [arc_easy, hellaswag]; empty for none
  folder: null  # your own task files and their data
  limit: null  # items of each task, at most; empty for all
  num_fewshot: null  # examples in each prompt; empty for the task's own number
  chat: false  # put the items in the model's chat template
  batch_size: 4  # items scored at once

wandb:  # Weights & Biases; needs the wandb extra
  project: null  # empty: nothing is logged
  entity: null  # the team; empty for your default
  offline: false  # log to logs/wandb alone, for a later `wandb sync`
