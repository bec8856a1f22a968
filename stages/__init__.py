"""The pipeline's stages. DVC runs each as `python -m stages.NAME`."""

import atexit
import gc
import logging
import os
import sys
import time
import warnings

STARTED = time.monotonic()

# These libraries read their switches when imported, so this has to run before any stage does.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# A progress bar appears only for long work, and in a log file only now and then.
os.environ.setdefault("TQDM_DELAY", "10")
os.environ.setdefault("TQDM_MININTERVAL", "0.2" if sys.stderr.isatty() else "60")
os.environ.setdefault("TQDM_MAXINTERVAL", "60")
# On a GPU, torch would hand some products to Triton, which needs gcc and Python's headers.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")

# Python would spend seconds on searching the objects that these libraries import for cycles: again
# and again while they load, and once more at exit.
gc.set_threshold(*gc.get_threshold()[:2], 500)
atexit.register(gc.freeze)

# Importing NNCF, torchao and bitsandbytes makes these warn of things that the pipeline never uses.
for _name in ("torch.utils._pytree", "torch.utils.cpp_extension", "bitsandbytes.backends.cpu.ops"):
    logging.getLogger(_name).setLevel(logging.ERROR)
logging.getLogger("huggingface_hub.repocard").setLevel(logging.ERROR)  # for a card with no metadata
warnings.filterwarnings("ignore", "Support for Transformers < .* is deprecated in PEFT")
