// The keys that a row sees in sparse attention: its best BUDGET whole blocks, and the unfinished block that it is in.
//
// `select_blocks` writes them in two forms. A tile of a prompt's rows goes through all keys and needs a *mask*, with a
// bit for each block. A single row reads only its own keys and needs a *list* of their blocks, in order.
module sparse;

import common.batch;

/// Places in a block; 0 where attention is dense.
public extern static const uint BLOCK = 0;
public extern static const uint BUDGET = 0;

public static const bool SPARSE = BLOCK > 0;
static const uint DIVISOR = SPARSE ? BLOCK : 1;

public uint wholeBlocks(uint place) { return (place + 1) / DIVISOR; }

/// Whether the row at this place leaves any key out.
public bool selects(uint place) { return SPARSE && wholeBlocks(place) > BUDGET; }

/// How many keys it sees.
public uint selectedKeys(uint place) { return min(wholeBlocks(place), BUDGET) * BLOCK + (place + 1) % DIVISOR; }

public struct SelectedBlocks
{
    /// [the list's BUDGET + 1 entries, then the mask's words][row of the batch]
    uint* words;

    public uint* entry(Batch* batch, uint row, uint number) { return words + (number * batch.count + row); }
    public uint* maskWord(Batch* batch, uint row, uint number) { return entry(batch, row, BUDGET + 1 + number); }

    /// Whether the row sees a key that doesn't come after it.
    public bool has(Batch* batch, uint row, uint key)
    {
        return (*maskWord(batch, row, key / DIVISOR / 32) >> key / DIVISOR % 32 & 1) != 0;
    }

    /// The place of one of the row's `selectedKeys`.
    public uint place(Batch* batch, uint row, uint number) { return *entry(batch, row, number / DIVISOR) * BLOCK + number % DIVISOR; }
}
