"""Which architectures the exporter takes, and with which version of Transformers."""

import transformers
from optimum.exporters.openvino import model_configs  # noqa: F401  (It registers the families.)
from optimum.exporters.tasks import TasksManager
from packaging.version import Version

from stages.core.errors import UserError

TEXT, IMAGES = "text-generation-with-past", "image-text-to-text"
# The versions that the tests run on, the pinned one first. Each family takes at least one of them.
VERSIONS = ("5.15.1", "5.0.0")


def require_exportable(model_type: str, sees: bool = False) -> None:
    """Refuses an architecture that the installed optimum-intel and Transformers cannot export."""
    if _exporter(model_type, sees) is None:
        raise UserError(
            f"the installed optimum-intel cannot export {model_type} models for text generation. "
            "Choose an architecture that it supports, such as Llama, Qwen or Mistral, "
            "or install a newer optimum-intel."
        )
    require_right_version(model_type, sees)


def _exporter(model_type: str, sees: bool) -> type | None:
    try:
        made: type = TasksManager.get_exporter_config_constructor(
            "openvino",
            task=IMAGES if sees else TEXT,
            model_type=model_type,
            library_name="transformers",
        ).func
    except (KeyError, ValueError):
        return None
    return made


def require_right_version(model_type: str, sees: bool) -> None:
    """Refuses an architecture that the exporter takes only with another Transformers."""
    exporter = _exporter(model_type, sees)
    least, most = (getattr(exporter, f"{k}_TRANSFORMERS_VERSION", None) for k in ("MIN", "MAX"))

    def fault(version: str) -> str | None:
        if least and Version(version) < Version(str(least)):
            return f"at least {least}"
        return f"at most {most}" if most and Version(version) > Version(str(most)) else None

    if bound := fault(Version(transformers.__version__).base_version):
        fitting = next((version for version in VERSIONS if not fault(version)), None)
        raise UserError(
            f"optimum-intel exports {model_type} models only with Transformers {bound}, and "
            f"{transformers.__version__} is installed. "
            + (
                f"Install such a version with `pip install transformers=={fitting}`."
                if fitting
                else "No version from 5.0 to 5.15 will do, so choose another model."
            )
        )
