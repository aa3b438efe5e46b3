// The sequences of a batch, as a recurrent layer finds them.
module sequences;

__exported import common.batch;
import common.words;

/// Whether the step verifies draft tokens, which may be wrong. Each row then leaves a state of its own.
public extern static const bool DRAFTS = false;

/// How prompts are cut into tiles of `size` tokens. `aligned` ones begin at its multiples, so maybe before their chunk.
public struct Tiling
{
    public uint size;
    public bool aligned;

    public uint place(Chunk chunk, uint tile) { return (aligned ? chunk.start / size * size : chunk.start) + tile * size; }
    public uint count(Chunk chunk) { return divideUp(chunk.start + chunk.rows - place(chunk, 0), size); }
}

/// A chunk with no rows stands for one that the batch doesn't have.
public struct Sequences
{
    Batch* batch;
    uint* chunks;
    /// The address of each sequence's recurrent state, or with DRAFTS of each row's.
    public float** states;

    /// A decoding sequence's row, with any drafts after it, and the state that it starts from.
    public Chunk decoding(uint index, out float* state)
    {
        let header = *batch;
        var chunk = loadChunk(chunks, index);
        state = states[DRAFTS ? min(chunk.firstRow, header.count - 1) : index];
        chunk.rows = index >= (DRAFTS ? header.prompts : header.decodes) ? 0 : DRAFTS ? chunk.rows : 1;
        return chunk;
    }

    public Chunk prompt(uint index)
    {
        let header = *batch;
        if (index >= header.prompts)
            return { 0, 0, 0, 0 };
        return loadChunk(chunks, header.decodes + index);
    }

    /// Finds the prompt that has a tile, and makes `tile` count from that prompt's first.
    public Chunk promptOf(inout uint tile, Tiling tiling)
    {
        let header = *batch;
        for (uint i = 0; i < header.prompts; i++)
        {
            let chunk = loadChunk(chunks, header.decodes + i);
            if (tile < tiling.count(chunk))
                return chunk;
            tile -= tiling.count(chunk);
        }
        return { 0, 0, 0, 0 };
    }

    /// How many tiles the prompts before this one have.
    public uint tilesBefore(uint index, Tiling tiling)
    {
        uint tiles = 0;
        for (uint i = 0; i < index; i++)
            tiles += tiling.count(prompt(i));
        return tiles;
    }
}
