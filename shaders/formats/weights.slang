// What a kernel that is generic over weights imports. A quantized format's module joins only the variants that use it,
// as its row in vkinfer/ops/formats.py says, so more formats don't slow the compilation of the others.
module weights;

__exported import formats.format;
__exported import formats.floats;
