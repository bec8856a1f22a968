"""Describes what a function or class takes, in a form that can be recorded and compared."""

import inspect


def described(thing):
    """Returns its parameters as text: `a, b=, *, c=, **more`. None if it has no signature."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in parameters
    ]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "")


def accepts_the_calls_of(present, released):
    """Whether every call that fits the `released` description fits the `present` one."""
    (old, old_named), (new, new_named) = _split(released), _split(present)
    optional = [*new[len(old) :], *(one for one in new_named if one not in old_named)]
    return (
        len(new) >= len(old)
        and all(now in (then, f"{then}=") for then, now in zip(old, new, strict=False))
        and set(old_named) <= {*new, *new_named}
        and all(one.endswith("=") or one.startswith("*") for one in optional)
    )


def _split(description):
    """Returns the parameters that may be given by position, and the others."""
    names = [one for one in description.split(", ") if one]
    end = next((i for i, one in enumerate(names) if one.startswith("*")), len(names))
    return names[:end], [one for one in names[end:] if one != "*"]
