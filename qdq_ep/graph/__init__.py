"""The ONNX graph: loading, types, constants and partitioning."""
