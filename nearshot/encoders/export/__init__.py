"""Conversion of a checkpoint to OpenVINO, with int8 quantization."""
