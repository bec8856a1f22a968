"""What the readers of conversations and the chat templates both know of a message.

A message has `role` and `content`. A reply may also have `reasoning_content`, `tool_calls`, and a
`weight` of 0 if it is not to be learnt. A tool's result may have `name` and `tool_call_id`.
"""

import json
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]
Note = Callable[[str], None]  # tells the user what is changed or lost
REASONING = ("reasoning_content", "thinking", "reasoning")


def dumped(value: Any) -> str:
    """Returns `value` as JSON, spelled as chat templates spell it."""
    return json.dumps(value, ensure_ascii=False, default=str)
