"""The fusing compiler: lazy tensors in, a program of kernel specs out. It knows no ONNX op."""
