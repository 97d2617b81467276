"""Image and text encoders on OpenVINO or torch, and the trained heads that adapt their output."""
