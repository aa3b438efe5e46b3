"""Tokenizers, chat templates and streamed text. Nothing here needs a GPU."""
