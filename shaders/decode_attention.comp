#version 450
// The q/k/v product and attention for one token, which saves a small model a wave in five.
// A workgroup computes one query head, and for itself the key and the value that go with it. The
// earlier keys and values are on their way meanwhile. PAIRS is 3 * PAIR_GAP.
#include "decode.glsl"

layout(constant_id = 51) const uint WINDOW = 0;
layout(constant_id = 52) const uint PAGES_PER_SEQUENCE = 1;
layout(constant_id = 53) const float SCALE = 1.0;

layout(binding = 6) readonly buffer Earlier { uvec4 data[]; } earlier;  // the cache
layout(binding = 7) readonly buffer Pages { uint data[]; } pages;

const uint HEAD_SIZE = 2 * PAIR_GAP, HEAD_VECTORS = HEAD_SIZE / 8, GROUP_HEADS = QUERY_HEADS / KV_HEADS;
#define HEADS 1
#define BYTES false
#define SHARD_HEADS KV_HEADS
uint first_query_head() { return 0; }

#include "cache.glsl"
#include "softmax.glsl"

shared vec2 new_query[PAIR_GAP];
shared uint new_halves[2 * PAIR_GAP];  // the key, then the value

uvec4 keys[4], values[4];

// Never of the row's own position, which another workgroup may be writing.
void load_earlier(Row row, uint page, uint own) {
    if (own >= row.position) return;
    uint at = keys_in(page, own, gl_WorkGroupID.x) + own_vector();
    UNROLLED(i, 4) {
        uint from = at + min(i, row.position - 1 - own) * HEAD_VECTORS;
        keys[i] = earlier.data[from];
        values[i] = earlier.data[from + KEYS_TO_VALUES];
    }
}

uvec4 new_vector(uint first) {
    uint at = first + 4 * own_vector();
    return uvec4(new_halves[at], new_halves[at + 1], new_halves[at + 2], new_halves[at + 3]);
}

void main() {
    uint head = gl_WorkGroupID.x, part = THREAD % PAIRS / PAIR_GAP, element = THREAD % PAIR_GAP;
    uint product_head = part == 0 ? head : QUERY_HEADS + (part - 1) * KV_HEADS + head / GROUP_HEADS;
    uint pair = product_head * PAIR_GAP + element;
    Row row = step.row[0];
    request_operands(pair);
    uint start = oldest_seen(row.position) / 4 * 4, offset = THREAD / HEAD_LANES * 4;
    EpilogueInputs operands;
    if (THREAD < PAIRS) operands = load_epilogue_inputs(0, pair);
    uint page = page_of(row.sequence, min(start + offset, row.position));
    take_input();
    load_earlier(row, page, start + offset);
    multiply_pair(pair);
    if (THREAD < PAIRS && operands.live) {
        vec2 y = apply_rope(pair, intBitsToFloat(sum_of_slices(0)) * input_factor(0) + operands.bias, operands);
        if (part == 0) new_query[element] = y;
        else new_halves[THREAD - PAIR_GAP] = halves_or_nan(y);
        if (part > 0 && head % GROUP_HEADS == 0) store_in_cache(pair, y, operands.slot);
    }
    barrier();

    uint at = 4 * own_vector();
    start_head(0, vec4(new_query[at], new_query[at + 1]), vec4(new_query[at + 2], new_query[at + 3]), SCALE);
    uint ahead = gl_SubgroupID * (SUBGROUP / HEAD_LANES * 4);  // a subgroup with nothing to see rests
    for (uint first = start; first + ahead <= row.position; first += POSITIONS_AT_ONCE) {
        uint own = first + offset;
        if (first > start) load_earlier(row, page_of(row.sequence, min(own, row.position)), own);
        UNROLLED(i, 4) if (own + i >= row.position) {
            keys[i] = new_vector(0);
            values[i] = new_vector(PAIR_GAP);
        }
        attend(keys, values, sees(row.position, own));
    }
    if (start + ahead <= row.position) merge_in_team();
    barrier();
    if (THREAD < HEAD_SIZE) {
        Merged all = merge_teams(0, THREAD, row.position + 1 - start);
        result.data[head * HEAD_SIZE + natural_order(THREAD)] = floatBitsToUint(all.value / all.mass);
    }
}
