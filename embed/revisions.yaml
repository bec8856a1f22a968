# The hub commit that each model and data set is held at. `resolve` adds missing lines.
# Delete a line to move to the newest commit, or write another commit in its place.
HuggingFaceTB/SmolVLM-256M-Instruct: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
