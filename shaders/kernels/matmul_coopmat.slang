// Many tokens through a linear layer, on cooperative matrices of any shape and any order of elements.
//
// A workgroup computes TILE_ROWS outputs for TILE_TOKENS tokens, and each subgroup a rectangle of them. Weights are
// decoded into shared memory two groups at a time, so that neighbouring threads load neighbouring bytes. The staged
// activations are copied there one group at a time, which leaves room for more workgroups on a core. While the
// subgroups multiply, the next weights and activations are on their way into registers.
//
// The results go through shared memory too, which is how a thread comes to hold neighbouring ones.
import common.matmul;
import common.matrix;

extern struct Weights : IFormat;
extern struct Element : IElement;
extern struct Tiling : ITiling;
extern struct Epilogue : IEpilogue;
extern static const uint TILE_ROWS;
extern static const uint TILE_TOKENS;
/// How many subgroups divide the rows among them. The others have the same rows for other tokens.
extern static const uint ROW_SUBGROUPS;
/// Whether the next weights wait in registers. Where registers are scarce, other workgroups hide their loads instead.
extern static const bool WEIGHTS_AHEAD;
/// The groups of a row in one turn of the loop: 2, or 4 for Mesa on Intel's GPUs, which copies all the sums in each turn.
extern static const uint TURN;
/// Whether weights are decoded as floats. Intel's GPUs spend an instruction on each half, and more on taking pairs apart.
extern static const bool DECODES_FLOATS;

[vk::push_constant] Matmul<Tiling, Epilogue> arguments;

static const uint SUBGROUPS = THREADS / SUBGROUP_SIZE;
static const uint ROW_MATRICES = TILE_ROWS / ROW_SUBGROUPS / MATRIX_M;
static const uint TOKEN_MATRICES = TILE_TOKENS / (SUBGROUPS / ROW_SUBGROUPS) / MATRIX_N;
static const uint WEIGHT_LOADS = (2 * TILE_ROWS + THREADS - 1) / THREADS;
static const uint INPUT_LOADS = (4 * TILE_TOKENS + THREADS - 1) / THREADS;

// In words. Each pitch is 16 bytes more than a row has, which spreads the rows over the banks.
static const uint WEIGHT_PITCH = 36;
static const uint INPUT_PITCH = 20;
static const uint FIRST_INPUT = TILE_ROWS * WEIGHT_PITCH;
static const uint OPERAND_WORDS = FIRST_INPUT + TILE_TOKENS * INPUT_PITCH;
static const uint RESULT_WORDS = MATRIX_M * MATRIX_N;

/// The weights and then the activations. At the end it holds a matrix of results for each subgroup.
groupshared uint tile[OPERAND_WORDS > SUBGROUPS * RESULT_WORDS ? OPERAND_WORDS : SUBGROUPS * RESULT_WORDS];

void storeOctet(uint first, uint4 words)
{
    [ForceUnroll]
    for (uint i = 0; i < 4; i++)
        tile[first + i] = words[i];
}

uint2 decode<Group : IUnpacked>(Group group, uint quad)
{
    if (!DECODES_FLOATS)
        return Element.quad(group, quad);
    let values = group.floats(quad);
    return { Element.pack(values.xz), Element.pack(values.yw) };
}

/// A thread's share of two groups of each row, on its way from device memory to the tile.
struct WeightShare
{
    Weights weights[WEIGHT_LOADS];

    __init(Work work, uint firstRow, uint firstGroup, uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < WEIGHT_LOADS; i++)
            weights[i] = work.load<Weights>(firstRow + (i * THREADS + thread) / 2, firstGroup + thread % 2);
    }

    void store(uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < WEIGHT_LOADS; i++)
        {
            let row = (i * THREADS + thread) / 2;
            if (2 * TILE_ROWS % THREADS != 0 && row >= TILE_ROWS)
                continue;
            let group = weights[i].unpack();
            [ForceUnroll]
            for (uint octet = 0; octet < 4; octet++)
                storeOctet(row * WEIGHT_PITCH + thread % 2 * 16 + 4 * octet, uint4(decode(group, 2 * octet), decode(group, 2 * octet + 1)));
        }
    }
}

/// The same for one group of each token.
struct InputShare
{
    uint4 octets[INPUT_LOADS];

    __init(Work work, uint firstToken, uint group, uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < INPUT_LOADS; i++)
        {
            let token = min(firstToken + (i * THREADS + thread) / 4, work.end - 1);
            let row = arguments.staged + 4 * (token * roundUp(OCTETS, 16) + thread % 4);
            octets[i] = load4(row + 16 * min(group, roundUp(GROUPS, TURN) - 1));
        }
    }

    void store(uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < INPUT_LOADS; i++)
        {
            let token = (i * THREADS + thread) / 4;
            if (4 * TILE_TOKENS % THREADS == 0 || token < TILE_TOKENS)
                storeOctet(FIRST_INPUT + token * INPUT_PITCH + thread % 4 * 4, octets[i]);
        }
    }
}

/// Adds the products of WORDS of each row to a subgroup's sums. Its weights and activations start at these words.
[ForceInline]
void multiply<let WORDS : uint>(uint firstWeight, uint firstInput, inout SumMatrix sums[ROW_MATRICES * TOKEN_MATRICES])
{
    [ForceUnroll]
    for (uint word = 0; word < WORDS; word += MATRIX_K / 2)
    {
        LeftMatrix<Element> weights[ROW_MATRICES];
        [ForceUnroll]
        for (uint r = 0; r < ROW_MATRICES; r++)
            weights[r] = LeftMatrix<Element>.Load<BY_ROWS>(tile, firstWeight + r * MATRIX_M * WEIGHT_PITCH + word, WEIGHT_PITCH);
        [ForceUnroll]
        for (uint t = 0; t < TOKEN_MATRICES; t++)
        {
            let inputs = RightMatrix<Element>.Load<BY_COLUMNS>(tile, firstInput + t * MATRIX_N * INPUT_PITCH + word, INPUT_PITCH);
            [ForceUnroll]
            for (uint r = 0; r < ROW_MATRICES; r++)
                sums[t * ROW_MATRICES + r] = multiplyAdd<Element>(weights[r], inputs, sums[t * ROW_MATRICES + r]);
        }
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let firstToken = workgroup.x * TILE_TOKENS;
    let firstRow = workgroup.y * TILE_ROWS;
    let work = arguments.tiling.work<Weights>(workgroup.x);
    if (firstToken >= work.end)
        return;
    let myRow = subgroupId() % ROW_SUBGROUPS * ROW_MATRICES * MATRIX_M;
    let myToken = subgroupId() / ROW_SUBGROUPS * TOKEN_MATRICES * MATRIX_N;

    SumMatrix sums[ROW_MATRICES * TOKEN_MATRICES];
    [ForceUnroll]
    for (uint i = 0; i < ROW_MATRICES * TOKEN_MATRICES; i++)
        sums[i] = SumMatrix(0.0);

    let groups = opaque(GROUPS);  // or Mesa for Intel moves the test to the end of the loop, and keeps the sums twice
    var inputs = InputShare(work, firstToken, 0, thread);
    var weights = WeightShare(work, firstRow, 0, thread);
    [loop]
    for (uint firstGroup = 0; firstGroup < groups; firstGroup += TURN)
    {
        [ForceUnroll]
        for (uint i = 0; i < TURN; i++)
        {
            if (i % 2 == 0 && WEIGHTS_AHEAD)
                weights.store(thread);
            else if (i % 2 == 0 && (THREADS <= 2 * TILE_ROWS || thread < 2 * TILE_ROWS))
                WeightShare(work, firstRow, firstGroup + i, thread).store(thread);
            inputs.store(thread);
            GroupMemoryBarrierWithGroupSync();
            inputs = InputShare(work, firstToken, firstGroup + i + 1, thread);
            if (i % 2 == 0 && WEIGHTS_AHEAD)
                weights = WeightShare(work, firstRow, firstGroup + i + 2, thread);
            if (MATRIX_K >= 16)
                multiply<GROUP / 2>(myRow * WEIGHT_PITCH + i % 2 * 16, FIRST_INPUT + myToken * INPUT_PITCH, sums);
            else  // only a CPU has such narrow matrices, and it is slow to compile each product
            {
                [loop]
                for (uint word = 0; word < GROUP / 2; word += MATRIX_K / 2)
                    multiply<MATRIX_K / 2>(myRow * WEIGHT_PITCH + i % 2 * 16 + word, FIRST_INPUT + myToken * INPUT_PITCH + word, sums);
            }
            GroupMemoryBarrierWithGroupSync();
        }
    }

    let mine = subgroupId() * RESULT_WORDS;
    [ForceUnroll]
    for (uint i = 0; i < ROW_MATRICES * TOKEN_MATRICES; i++)
    {
        sums[i].Store<BY_COLUMNS>(tile, mine, MATRIX_M);
        GroupMemoryBarrierWithGroupSync();
        [loop]
        for (uint at = thread % SUBGROUP_SIZE * 2; at < RESULT_WORDS; at += SUBGROUP_SIZE * 2)
        {
            let token = firstToken + myToken + i / ROW_MATRICES * MATRIX_N + at / MATRIX_M;
            let row = firstRow + myRow + i % ROW_MATRICES * MATRIX_M + at % MATRIX_M;
            let values = asfloat(uint2(tile[mine + at], tile[mine + at + 1]));
            if (token < work.end)
                arguments.finish(token, row, roundedProduct(values, arguments.factors[token]), arguments.fetch(token, row));
        }
        GroupMemoryBarrierWithGroupSync();
    }
}
