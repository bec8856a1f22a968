"""Every public name of the first release still imports, and takes the arguments that it took."""

import functools
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import signatures
import tiny

from stages.core.compat import names

RELEASED = json.loads((Path(__file__).parent / "format_1/names.json").read_text())


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_module_has_its_names_and_signatures(module):
    imported, changed = importlib.import_module(module), {}
    for name, released in RELEASED[module].items():
        present = signatures.described(functools.reduce(getattr, name.split("."), imported))
        if released is not None and not signatures.accepts_the_calls_of(present, released):
            changed[name] = released, present
    assert changed == {}


@pytest.mark.parametrize(
    ("present", "accepted"),
    [
        ("a, b=, *, c=", True),
        ("a=, b=, d=, *, c=, e=", True),
        ("a, b=, c=", True),
        ("a, b, *, c=", False),
        ("x, b=, *, c=", False),
        ("a, b=", False),
        ("a, b=, *, c=, e", False),
        ("a, *, b=, c=", False),
    ],
)
def test_a_signature_may_only_grow_optional_parameters(present, accepted):
    assert signatures.accepts_the_calls_of(present, "a, b=, *, c=") == accepted


def test_the_table_lists_only_what_was_released():
    for module, (_, exceptions) in names.MODULES.items():
        assert exceptions.keys() <= RELEASED[names.PACKAGE + module].keys(), module


def test_every_spelling_of_an_import_works_and_light_modules_stay_light():
    script = (
        "import sys, stages.core.errors; from stages.core import schema; "
        "from stages.core.paths import *; from stages.core.params import load; "
        "assert isinstance(load(parameters()), schema.Params) and MODEL.name == 'model'; "
        "assert stages.core.errors.UserError and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tiny.ROOT, check=True)
