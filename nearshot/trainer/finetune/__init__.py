"""Training of whole encoders: LoRA, full fine-tuning, SimCLR and MoCo."""
