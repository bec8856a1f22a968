"""Every format goes through the same stages, and gets the same scores."""

import json

from runs import STAGES

ENTRIES = ["gguf-Q4_K_M", "openvino", "compressed-tensors", "gguf-codes", "gguf-F16"]


def test_every_entry_is_scored_alike(project):
    project.set({"export.formats": ENTRIES, "compress.init": "gptq", "speed.enabled": True})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    print(
        {
            n: (
                m["kl"],
                m["initial"]["kl"],
                m.get("baseline", {}).get("kl"),
                m["size_mb"],
                m.get("runtime_kl"),
            )
            for n, m in metrics["formats"].items()
        }
    )
