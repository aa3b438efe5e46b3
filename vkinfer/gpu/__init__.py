"""Raw Vulkan and the Slang compiler. Nothing here knows about language models."""
