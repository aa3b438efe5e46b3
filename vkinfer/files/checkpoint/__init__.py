"""Reads Hugging Face checkpoints and restates them in GGUF terms. A model family is one file here."""
