"""From ONNX nodes to programs: which nodes the GPU takes, and the trace of an island."""
