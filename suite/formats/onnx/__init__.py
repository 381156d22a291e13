"""Reading and writing ONNX files. Only this package needs the `onnx` library."""
