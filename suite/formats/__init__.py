"""Files that hold models and properties: the native format, ONNX and VNN-LIB."""
