"""Inference for neural networks: in OpenVINO if it reproduces their scores, else natively."""
