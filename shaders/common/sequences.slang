// The sequences of a batch, as a recurrent layer finds them.
module sequences;

__exported import common.batch;
import common.words;

/// Whether the step verifies draft tokens, which may be wrong. Each row then leaves a state of its own.
public extern static const bool DRAFTS = false;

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

    /// Finds the prompt that has a tile of `size` rows, and makes `tile` count from that prompt's start.
    public Chunk promptOf(inout uint tile, uint size)
    {
        let header = *batch;
        for (uint i = 0; i < header.prompts; i++)
        {
            let chunk = loadChunk(chunks, header.decodes + i);
            let tiles = divideUp(chunk.rows, size);
            if (tile < tiles)
                return chunk;
            tile -= tiles;
        }
        return { 0, 0, 0, 0 };
    }
}
