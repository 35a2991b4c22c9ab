"""onnxruntime's options, and the one place that opens its sessions. It knows no model of ours."""
