// The ragged batch that a step works on: rows of many sequences, one after the other, with no padding.
//
// It is device data, so a step that was recorded once serves any sequences at any positions. Decoding sequences come
// first, with a row each, and then chunks of prompts. `ops/batch.py` writes all of this.
module batch;

import common.words;

/// Positions in a page of the KV cache.
public static const uint PAGE = 128;
/// The `sequence` of a row that is not in use.
public static const uint NO_SEQUENCE = ~0u;
/// Added to a slot's number, it stands for the token that was last sampled there, which the host has not yet seen.
public static const uint LAST_SAMPLED = 1u << 31;

public struct Batch
{
    /// Rows in use. A step is recorded for a number of rows, and may be run with fewer.
    public uint count;
    public uint decodes;
    public uint prompts;
}

public struct Row
{
    public uint token;
    public uint sequence;
    /// How many tokens of the sequence come before it, which says where its key and value go.
    public uint place;
    /// What the position embedding makes of it.
    public uint position;
}

/// Consecutive rows of one sequence.
public struct Chunk
{
    public uint sequence;
    public uint firstRow;
    public uint rows;
    /// The place of its first row.
    public uint start;
    /// How many of its last rows are a picture's, where those see each other. It is the upper half of the first word.
    public uint pictureRows = 0;
}

/// The addresses of a sequence's pages. A page begins with the ids of its PAGE tokens.
public struct PageTable
{
    uint** pages;

    public uint* page(uint place) { return pages[place / PAGE]; }
    public uint* token(uint place) { return page(place) + place % PAGE; }
}

public struct PageTables
{
    uint** first;
    /// From one sequence's table to the next.
    uint stride;
    /// Where a layer's part of each page begins, in words.
    public uint offset;

    public PageTable of(uint sequence)
    {
        PageTable table;
        table.pages = first + sequence * stride;
        return table;
    }
}

// Each in one load.
public Row loadRow(uint* rows, uint index)
{
    let words = load4(rows + 4 * index);
    return { words.x, words.y, words.z, words.w };
}

public Chunk loadChunk(uint* chunks, uint index)
{
    let words = load4(chunks + 4 * index);
    return { words.x & 0xffff, words.y, words.z, words.w, words.x >> 16 };
}
