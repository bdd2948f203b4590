"""The losses of detection and classification heads, on PyTorch."""
