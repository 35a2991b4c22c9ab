"""The fusing compiler: lazy tensors in, a program of dispatches out. It knows no ONNX op."""
