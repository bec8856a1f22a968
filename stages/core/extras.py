"""The optional packages."""

import importlib.util

from stages.core.errors import UserError


def require(module: str, key: str) -> None:
    """`key` is the parameter that asks for it."""
    if importlib.util.find_spec(module) is None:
        package = module.replace("_", "-")
        raise UserError(
            f"{key} is set, but {package} is not installed. Run "
            f"`pip install -c requirements.txt {package}`, or leave {key} empty."
        )
