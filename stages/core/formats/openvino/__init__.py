"""OpenVINO IR, for GenAI and OpenVINO Model Server."""
