"""CPU islands and the oracle. The only maker of onnxruntime sessions."""
