// The end of every matrix product. Kernels compute rows in pairs, PAIR_GAP apart, so that one
// thread holds both numbers that RoPE turns, or a gate and what it gates.
#include "fixed_point.glsl"
#include "functions.glsl"

const uint STORE = 0, ADD = 1, GATE = 2, GATE_PAIRS = 3, ROPE_STORE = 4, ACTIVATE = 5, SPLIT = 6;

layout(constant_id = 30) const uint EPILOGUE = 0;
layout(constant_id = 32) const uint PAIR_GAP = 16;
layout(constant_id = 33) const bool BIAS = false;
layout(constant_id = 34) const bool EXACT = false;  // sums are int32, carried in a float's bits
layout(constant_id = 35) const uint QUERY_HEADS = 1;
layout(constant_id = 36) const uint KV_HEADS = 1;
// If not 0, the matrix stacks experts of so many rows, and `step` is a table of their choices.
layout(constant_id = 76) const uint EXPERT_ROWS = 0;
// For SPLIT, the widths of the parts. `out_stride` is then the number of tokens.
layout(constant_id = 100) const uint PART_0 = 0;
layout(constant_id = 101) const uint PART_1 = 0;
layout(constant_id = 102) const uint PART_2 = 0;
layout(constant_id = 103) const uint PART_3 = 0;
// With GATE_PAIRS, `operand` has the next matmul's gains. They are applied here, and so is its rotation
// within each 16 values, which lie in 16 lanes.
layout(constant_id = 106) const bool STARTS_ROTATION = false;
layout(constant_id = 109) const bool FIXED_OPERAND = false;  // one token's residual, in fixed point

layout(binding = 3) writeonly buffer Result { uint data[]; } result;
layout(binding = 4) readonly buffer Operand { float data[]; } operand;  // residual, gate or angles
layout(binding = 4) readonly buffer OperandWords { uint data[]; } operand_words;
layout(binding = 5) readonly buffer STEP_BLOCK;
layout(binding = 6) writeonly buffer Cache { uint data[]; } cache;

// Sums travel as integers, since a driver may flush a float that is denormal.
int add_sums(int a, int b) {
    return EXACT ? a + b : floatBitsToInt(intBitsToFloat(a) + intBitsToFloat(b));
}

uint pair_row(uint pair, uint side) { return (pair / PAIR_GAP * 2 + side) * PAIR_GAP + pair % PAIR_GAP; }

#define OWN_ROWS (EXPERT_ROWS > 0 ? EXPERT_ROWS : push.rows)
#define FIRST_OUTPUT (EXPERT_ROWS > 0 ? 0 : push.first_row)

uint expert_row = 0;  // the first of this workgroup's expert, in this shard

// Takes the expert of this row of the table. Returns false if that lies in another shard.
bool choose_expert(uint token) {
    if (EXPERT_ROWS == 0) return true;
    expert_row = step.row[token].sequence * EXPERT_ROWS - push.first_row;
    return expert_row < push.rows;
}

// Threads past the end of the matrix compute its last row, and store nothing.
uint row_to_load(uint pair, uint side) { return (EXPERT_ROWS > 0 ? expert_row : 0) + min(pair_row(pair, side), OWN_ROWS - 1); }

// What `apply_epilogue` reads. Decode kernels fetch it before the product, to hide its latency.
struct EpilogueInputs {
    bool live;
    vec2 operand;
    vec2 bias;
    uint slot;  // in the cache; or for an expert, the choice
    uvec2 high, low;  // with FIXED_OPERAND, in place of `operand`
};

EpilogueInputs load_epilogue_inputs(uint token, uint pair) {
    EpilogueInputs operands = EpilogueInputs(token < step.count, vec2(0), vec2(0), 0, uvec2(0), uvec2(0));
    UNROLLED(side, 2) {
        uint row = row_to_load(pair, side);
        if (BIAS) operands.bias[side] = uintBitsToFloat(weights.data[push.bias_at + row]);
        if (FIXED_OPERAND) {
            operands.high[side] = operand_words.data[push.first_row + row];
            operands.low[side] = operand_words.data[push.out_stride + push.first_row + row];
        } else if (EPILOGUE == ADD || EPILOGUE == GATE)
            operands.operand[side] = operand.data[token * push.out_stride + push.first_row + row];
        if (EPILOGUE == ROPE_STORE) {
            uint angle = step.row[token].position * PAIR_GAP + pair % PAIR_GAP;
            operands.operand[side] = operand.data[2 * angle + side];
        }
    }
    if (STARTS_ROTATION) operands.operand.x = operand.data[min(pair, push.rows / 2 - 1)];
    if (EPILOGUE == ROPE_STORE) operands.slot = step.row[token].slot;
    if (EXPERT_ROWS > 0) operands.slot = step.row[token].token;
    return operands;
}

uint head_of(uint pair) { return (push.first_row / 2 + pair) / PAIR_GAP; }  // among q, k and v

// RoPE, which leaves values alone.
vec2 apply_rope(uint pair, vec2 y, EpilogueInputs operands) {
    vec2 turn = operands.operand;
    return head_of(pair) < QUERY_HEADS + KV_HEADS ? turn.x * y + turn.y * vec2(-y.y, y.x) : y;
}

// Heads are stored with elements i and i + size / 2 side by side, so a pair fills one word.
void store_in_cache(uint pair, vec2 y, uint slot) {
    uint head = head_of(pair) - QUERY_HEADS, line = (slot / PAGE * KV_HEADS + head % KV_HEADS) * PAGE + slot % PAGE;
    cache.data[head / KV_HEADS * push.values_at + line * PAIR_GAP + pair % PAIR_GAP] = halves_or_nan(y);
}

void rope_and_store(uint token, uint pair, vec2 y, EpilogueInputs operands) {
    y = apply_rope(pair, y, operands);
    uint at = token * push.out_stride + push.first_row + 2 * pair;
    if (head_of(pair) >= QUERY_HEADS) store_in_cache(pair, y, operands.slot);
    else UNROLLED(side, 2) result.data[at + side] = floatBitsToUint(y[side]);
}

void store_in_part(uint token, uint row, float y) {
    const uint second = CEIL_DIV(PART_0, 64) * 64, third = second + CEIL_DIV(PART_1, 64) * 64;
    const uint fourth = third + CEIL_DIV(PART_2, 64) * 64;
    uint start = row < second ? 0 : row < third ? second : row < fourth ? third : fourth;
    uint width = row < second ? PART_0 : row < third ? PART_1 : row < fourth ? PART_2 : PART_3;
    if (row - start < width) result.data[start * push.out_stride + token * (width + 3 & ~3u) + row - start] = floatBitsToUint(y);
}

float with_rotation_started(float y, uint pair, float gain) {
#ifdef SUBGROUPS
    if (STARTS_ROTATION) {
        y *= gain;
        REPEATED(level, 4, y = ((pair >> level & 1) == 0 ? y : -y) + subgroupShuffleXor(y, 1u << level))
    }
#endif
    return y;
}

void apply_epilogue(uint token, uint pair, ivec2 sums, float factor, EpilogueInputs operands) {
    if (!operands.live || pair_row(pair, 0) >= OWN_ROWS) return;
    if (EXPERT_ROWS > 0 && operands.slot == NO_CHOICE) return;
    vec2 y = intBitsToFloat(sums) * factor + operands.bias;
    uint at = (EXPERT_ROWS > 0 ? operands.slot : token) * push.out_stride;
    if (EPILOGUE == ROPE_STORE) {
        rope_and_store(token, pair, y, operands);
    } else if (EPILOGUE == GATE_PAIRS) {
        result.data[at + FIRST_OUTPUT / 2 + pair] = floatBitsToUint(with_rotation_started(gated(y.x, y.y), pair, operands.operand.x));
    } else {
        UNROLLED(side, 2) if (pair_row(pair, side) < OWN_ROWS) {
            if (EPILOGUE == ADD) y[side] += FIXED_OPERAND ? from_fixed_point(operands.high[side], operands.low[side]) : operands.operand[side];
            if (EPILOGUE == ACTIVATE) y[side] = activate(y[side]);
            if (EPILOGUE == GATE) y[side] *= activate(operands.operand[side]);
            uint row = FIRST_OUTPUT + pair_row(pair, side);
            if (EPILOGUE == SPLIT) store_in_part(token, row, y[side]);
            else result.data[at + row] = EXACT ? uint(sums[side]) : floatBitsToUint(y[side]);
        }
    }
}
