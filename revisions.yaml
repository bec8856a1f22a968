# The hub commit that each model and data set is held at. `resolve` adds missing lines.
# Delete a line to move to the newest commit, or write another commit in its place.
HuggingFaceTB/SmolLM2-135M-Instruct: 12fd25f77366fa6b3b4b768ec3050bf629380bac
sentence-transformers/all-mpnet-base-v2: e8c3b32edf5434bc2275fc9bab85f82640a19130
