#version 450
// One token's attention and the output projection after it, which saves a layer a wave. A workgroup has
// one head, which is one block of the matrix, and a thread has one row. The weights are on their way
// while it attends, or with SPLITS merges the shares of a long context. The heads meet in fixed point.
#extension GL_EXT_integer_dot_product : require
#include "common.glsl"
#include "shape.glsl"
#include "weights.glsl"

layout(constant_id = 6) const uint SPLITS = 1;
layout(constant_id = 35) const uint QUERY_HEADS = 1;
layout(constant_id = 36) const uint KV_HEADS = 1;
layout(constant_id = 51) const uint WINDOW = 0;
layout(constant_id = 52) const uint PAGES_PER_SEQUENCE = 1;
layout(constant_id = 53) const float SCALE = 1.0;

layout(binding = 1) readonly buffer Shares { float data[]; } shares;  // `source`, which is otherwise the query
layout(binding = 3) buffer Result { uint data[]; } result;
layout(binding = 5) readonly buffer STEP_BLOCK;
layout(binding = 6) readonly buffer Cache { uvec4 data[]; } cache;
layout(binding = 7) readonly buffer Pages { uint data[]; } pages;

const uint HEAD_SIZE = WIDTH, HEAD_VECTORS = HEAD_SIZE / 8;
#define HEAD gl_WorkGroupID.y
#define HEADS 1
#define BYTES false
#define SHARD_HEADS KV_HEADS
#define TOKENS 1
#define SIDES 1
#define EXACT false
uint first_query_head() { return 0; }

#include "matmul.glsl"
#include "transform.glsl"
#include "cache.glsl"
#include "softmax.glsl"

shared vec4 attended[HEAD_SIZE / 4];
shared uvec4 input_bytes[VECTORS];
shared uvec2 input_act_scales[GROUPS];

uvec4 activation(uint token, uint block, uint index) { return input_bytes[index]; }
uint activation_word(uint token, uint block, uint index) { return input_bytes[index / 4][index % 4]; }
uvec2 act_scale(uint token, uint block, uint group) { return input_act_scales[group]; }
void store_bytes(uint token, uint block, uint quad, ivec4 values, bool live) {
    input_bytes[quad / 4][quad % 4] = pack_bytes(values);
}
void store_act_scale(uint token, uint block, uint group, uvec2 act_scale) { input_act_scales[group] = act_scale; }

// This and the next leave their parts for `merge_teams`, and return the positions that it asks for.
uint attend_in_teams() {
    Row row = step.row[0];
    uint query = (HEAD * HEAD_VECTORS + own_vector()) * 2;
    start_head(0, source.data[query], source.data[query + 1], SCALE);
    uint start = oldest_seen(row.position) / 4 * 4, offset = THREAD / HEAD_LANES * 4;
    uint page = page_of(row.sequence, min(start + offset, row.position));
    for (uint first = start; first <= row.position; first += POSITIONS_AT_ONCE) {
        uint own = min(first + offset, row.position), at = keys_in(page, own, HEAD) + own_vector();
        uvec4 keys[4], values[4];
        UNROLLED(i, 4) {
            uint from = at + min(i, row.position - own) * HEAD_VECTORS;
            keys[i] = cache.data[from];
            values[i] = cache.data[from + KEYS_TO_VALUES];
        }
        page = page_of(row.sequence, min(own + POSITIONS_AT_ONCE, row.position));
        subgroupBarrier();  // as in attention.comp
        attend(keys, values, sees(row.position, first + offset));
    }
    merge_in_team();
    return row.position + 1 - start;
}

uint take_shares() {
    uint team = gl_SubgroupID, first = (HEAD * SPLITS + team) * (HEAD_SIZE + 2), lane = gl_SubgroupInvocationID;
    if (team < SPLITS) {
        vec4 quad;
        UNROLLED(c, 4) quad[c] = shares.data[first + 4 * lane + c];
        team_values[team * LANES + lane] = quad;
        if (lane == 0) team_weights[team] = vec2(shares.data[first + HEAD_SIZE], shares.data[first + HEAD_SIZE + 1]);
    }
    return SPLITS * (TEAM / HEAD_LANES * 4);
}

void main() {
    uint row = gl_WorkGroupID.x * THREADS + THREAD, block = HEAD;
    Strip strips[1] = Strip[](load_part(min(row, push.rows - 1), block, 0));
    vec4 gain = GAIN && THREAD < LANES ? uintBitsToFloat(transform.data[block * LANES + THREAD]) : vec4(1);
    uint positions = SPLITS > 1 ? take_shares() : attend_in_teams();
    barrier();
    if (THREAD < HEAD_SIZE) {
        Merged all = merge_teams(0, THREAD, positions);
        uint element = SPLITS > 1 ? THREAD : natural_order(THREAD);
        attended[element / 4][element % 4] = all.value / all.mass;
    }
    barrier();
    if (gl_SubgroupID == 0) {
        vec4 x[4];
        x[0] = attended[THREAD] * gain;
        rotate_block(x);
        quantize_block(0, block, x, block_scale(x, block), rotation_factor(), true);
    }
    barrier();
    sums[0][0] = 0;
    multiply(strips, block);
    if (row >= push.rows) return;
    uvec2 words = to_fixed_point(intBitsToFloat(sums[0][0]));
    atomicAdd(result.data[row], words.x);
    if (words.y == OUT_OF_RANGE) atomicOr(result.data[push.rows + row], words.y);
    else atomicAdd(result.data[push.rows + row], words.y);
}
