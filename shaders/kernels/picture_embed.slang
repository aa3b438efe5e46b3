// Puts the embeddings of pictures' tokens into their rows of the residual stream. A thread for four columns.
//
// The first level replaces what the token's id looked up, and each other is added.
import common.batch;
import common.pictures;
import common.subgroup;
import common.words;

struct Arguments
{
    Batch* batch;
    PictureRow* pictures;
    float* residual;
    /// Between rows, and between a token's levels.
    uint stride;
    uint level;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (4 * id.x >= arguments.stride || id.y >= arguments.batch->count || arguments.pictures[id.y].isPicture == 0)
        return;
    let at = arguments.residual + (id.y * arguments.stride + 4 * id.x);
    let embedding = load4(arguments.pictures[id.y].embeddings + (arguments.level * arguments.stride + 4 * id.x));
    store4(at, arguments.level == 0 ? embedding : load4(at) + embedding);
}
