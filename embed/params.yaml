model: HuggingFaceTB/SmolVLM-256M-Instruct  # hub id or folder: a causal language model, LLaVA or SmolVLM
lr: 4.0e-4  # peak learning rate of the adapters
seed: 0  # for the adapters' start, the order of batches and dropout

runtime:
  device: auto  # auto | cpu | cuda; auto takes a GPU if there is one
  dtype: auto  # auto | bf16 | fp32; auto is bf16 on a GPU that has it, else fp32
  trust_remote_code: false  # let the Python files in the model's own repository run

data:
  source: data/triplets.csv  # file | folder | hub id | a list of these; see docs/embedding.md
  samples: null  # training triplets, at most; empty for all
  seqlen: null  # tuning sees only so many tokens of a text; empty for all. Nothing else cuts a text
  validation_samples: 16  # held-out triplets that choose the best adapter
  split_seed: 0  # chooses them; keep it fixed to compare runs
  config: null  # hub data set: its configuration, if it has several
  split: train  # hub data set: the split to read

prompts:  # each asks for one word; the hidden state that would give it is the embedding
  text: "<text>\nSummary above sentence in one word:"  # for a sentence
  image: "<image>\nSummary above image in one word:"  # for an image
  composed: "<image> change this <subject> to <text>\nDescribe the modified <subject> in one word:"  # for both; <subject> is "image", or FashionIQ's category
  chat: true  # send them as a user's turn, if the model has a chat template

lora:
  base: nf4  # nf4 (4 bits, with double quantization) | float
  rank: 16  # of the adapters
  alpha: 16.0  # an adapter counts alpha / rank times
  dropout: 0.0  # on the adapters' inputs
  target_modules: [all-linear]  # of the language model, or a list such as [q_proj, v_proj]

finetune:
  temperature: 0.05  # cosines are divided by it
  epochs: 1  # passes over the triplets; 0 exports the untuned model
  batch_size: 16  # triplets per optimizer step, over all processes; all are each other's negatives
  microbatch_size: 48  # sentences per forward pass; changes memory and speed, not the loss
  warmup: 0.1  # share of the steps over which the rate rises
  schedule: linear  # linear | cosine | constant: how it falls afterwards
  weight_decay: 0.0  # AdamW's decay
  max_grad_norm: 1.0  # gradients are clipped to this norm; 0 for no clipping
  gradient_checkpointing: false  # recompute activations, to save memory
  checkpoint_seconds: 300.0  # between checkpoints, besides one at each validation; 0 for those alone
  processes: auto  # auto (one for each GPU) | N
  sharding: ddp  # ddp (each process holds the whole model) | fsdp (a part; needs a float base)

evaluate:  # each of the first three may be empty
  pairs: data/pairs.csv  # two sentences and a score in each row: gives spearman
  triplets: data/test_triplets.csv  # gives accuracy
  retrieval: data/retrieval.jsonl  # a manifest, or FashionIQ's folder: gives recall
  fashioniq_split: val  # which of its caption files
  centre: false  # in a search for images, take the mean off the queries and off the gallery
  every_steps: 25  # between validations, besides one at each epoch; 0 for those alone
  interim_samples: 32  # cases of each kind that a validation scores too; 0 for none
  batch_size: 32  # texts embedded at once

export:
  weights: int8  # int8 | int4; the vision tower and the token embeddings stay in 8 bits
  group_size: 64  # int4: weights that share a scale

gates:  # limits for the verdict; each is auto, a number, or null for none
  max_export_loss: auto  # the adapter's score less the export's; auto: 0.02, or more on few cases
  max_tuning_loss: auto  # the untuned model's score less the export's; auto: no more than noise
  min_spearman: auto  # of the export; auto: better than chance
  min_accuracy: auto  # of the export; auto: better than chance
  min_recall_at_1: auto  # of the export, in every search; auto: better than chance
  min_recall_at_10: auto  # of the export, in every search; auto: none

wandb:  # Weights & Biases; needs the wandb extra
  project: null  # empty: nothing is logged
  entity: null  # the team; empty for your default
  offline: false  # log to logs/wandb alone, for a later `wandb sync`
