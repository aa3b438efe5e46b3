"""A file for each family of kernels: it picks the variant and the tile, and states what is read and written."""
