"""Model files: reading GGUF, fetching from the Hugging Face Hub, and converting checkpoints."""
