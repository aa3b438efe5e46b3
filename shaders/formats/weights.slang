// Every weight format, under its name in GGUF.
module weights;

__exported import formats.format;
__exported import formats.floats;
__exported import formats.blocks32;
__exported import formats.blocks256;
