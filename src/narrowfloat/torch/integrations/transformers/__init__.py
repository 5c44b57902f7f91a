"""Loading and saving transformers models with packed weights."""
