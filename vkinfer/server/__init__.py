"""An OpenAI-compatible HTTP server over the scheduler. It needs the extra `serve`."""
