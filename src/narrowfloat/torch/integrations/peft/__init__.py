"""LoRA on packed weights, through PEFT."""
