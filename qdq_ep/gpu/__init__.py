"""Adapters, buffers and pipelines. The only importer of wgpu; it knows no ONNX op."""
