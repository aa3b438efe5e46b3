// What a step knows of the rows that are a picture's. `engine/picture_rows.py` writes it.
module pictures;

/// Whether a picture's queries see all its keys, the later ones too.
public extern static const bool BOTH_WAYS = false;
/// How many of RoPE's pairs turn with a token's row in its picture, and how many with its column.
public extern static const uint ROW_PAIRS = 0;
public extern static const uint COLUMN_PAIRS = 0;
/// Whether pairs go in turn to time, rows and columns. Otherwise those of rows come first, and then of columns.
public extern static const bool INTERLEAVED_AXES = false;

public static const bool HAS_AXES = ROW_PAIRS + COLUMN_PAIRS > 0;

/// There is one for each row of a step. That of text is all zeros, unless its block begins in or before a picture.
public struct PictureRow
{
    /// The token's embeddings, one level after the other.
    public float* embeddings;
    /// Its row and column in the picture.
    public uint2 cell;
    /// The cell of the first token of the block of sparse attention that this row ends.
    public uint2 blockCell;
    /// What that token's position is more than it would be in plain text. It wraps around.
    public uint blockShift;
    public uint isPicture;
}

/// What a cell adds to the position of one of RoPE's pairs.
public uint along(uint2 cell, uint pair)
{
    if (INTERLEAVED_AXES)
        return pair % 3 == 1 && pair < 3 * ROW_PAIRS ? cell.x : pair % 3 == 2 && pair < 3 * COLUMN_PAIRS ? cell.y : 0;
    return pair < ROW_PAIRS ? cell.x : pair < ROW_PAIRS + COLUMN_PAIRS ? cell.y : 0;
}

public uint4 along(uint2 cell, uint4 pairs)
{
    return { along(cell, pairs.x), along(cell, pairs.y), along(cell, pairs.z), along(cell, pairs.w) };
}
