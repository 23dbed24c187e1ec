"""Files in and out: ONNX models and tensors."""
