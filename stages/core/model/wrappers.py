"""Runs one of a model's modules in another way, without changing that module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class Wrapper(nn.Module):
    """Takes the place of `wrapped`, and turns each call into `around(wrapped, *args, **kwargs)`.

    The wrapped module's attributes, and the names of its parameters, stay as they were.
    """

    def __init__(self, wrapped: nn.Module, around: Callable[..., Any]) -> None:
        super().__init__()
        self.wrapped, self._around = wrapped, around

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.wrapped, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        wrapped = super().__getattr__("wrapped")
        return wrapped if name == "wrapped" else getattr(wrapped, name)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped.state_dict(*args, **kwargs)


@contextmanager
def wrapping(model: nn.Module, arounds: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Wraps each named submodule for as long as the context lasts."""
    originals = {name: model.get_submodule(name) for name in arounds}
    try:
        for name, around in arounds.items():
            model.set_submodule(name, Wrapper(originals[name], around))
        yield
    finally:
        for name in reversed(originals):
            model.set_submodule(name, originals[name])


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Returns `value` with `function` applied to each tensor in its tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value
