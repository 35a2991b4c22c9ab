"""Is it faster than onnxruntime?"""
