// What the indexer of sparse attention keeps in a page, as halves: the key of each token, and then that of each block
// which ends there. The tokens' keys make the blocks', even where a draft is taken back or a prefix ends inside a block.
module index;

import common.batch;
__exported import common.sparse;

/// The indexer's queries for each token. They share one key.
public extern static const uint HEADS;
public extern static const uint HEAD;

/// HEAD, padded with zeros.
public static const uint DIMS = (HEAD + 7) / 8 * 8;
/// The blocks' keys are [octet][block], so that threads with neighbouring blocks load neighbouring addresses.
public static const uint OCTET_STRIDE = (PAGE + BLOCK - 1) / BLOCK * 4;

public uint* tokenKey(PageTables tables, uint sequence, uint place)
{
    return tables.of(sequence).page(place) + (tables.offset + place % PAGE * (DIMS / 2));
}

/// The first octet of a block's key.
public uint* blockKey(PageTables tables, uint sequence, uint block)
{
    let last = (block + 1) * BLOCK - 1;
    return tables.of(sequence).page(last) + (tables.offset + PAGE * (DIMS / 2) + last % PAGE / BLOCK * 4);
}
