"""Lists in a table's cells, as the usual programs write them."""

import json
import pprint

import numpy as np
import pytest

from stages.core.data.readers import cells, messages

TEXTS = ["a", "it's \"b\" 'c'", "None {d} [e] ['f' 'g']", "long " * 30]
TURNS = [{"role": "user", "content": "long " * 30}, {"role": "assistant", "content": "'a' 'b'"}]


@pytest.mark.parametrize("value", [TEXTS, TURNS, [TEXTS[:2], TEXTS[2:]], ["a", None, "b"]])
def test_a_list_is_the_same_from_json_python_and_numpy(value):
    for spelled in (json.dumps(value), repr(value), str(np.array(value))):
        assert cells.parsed(spelled, "here") == value


def test_a_string_that_pprint_has_broken_stays_one():
    assert cells.parsed(pprint.pformat(TURNS), "here") == TURNS


def test_an_array_that_numpy_has_shortened_is_no_list():
    assert cells.parsed(str(np.array(["a"] * 2000)), "here") is None


def test_a_history_that_numpy_has_printed_keeps_question_and_answer_apart():
    turns = messages.history(str(np.array([["Why?", "So."]])), "here", print)
    assert [turn["content"] for turn in turns] == ["Why?", "So."]
