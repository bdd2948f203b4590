"""Networks as plain data in the vocabulary of ONNX, and the builder that readers emit them with."""
