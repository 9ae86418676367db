// The end of every product. Rows go in pairs, PAIR_GAP apart, so that one thread has both numbers
// that RoPE turns, or a gate and what it gates.
#pragma once
#include "functions.cuh"

constexpr int STORE = 0, ADD = 1, GATE = 2, GATE_PAIRS = 3, ROPE_STORE = 4, ACTIVATE = 5, SPLIT = 6;

// If not 0, the matrix stacks experts of so many rows, and `step` is a table of their choices.
#ifndef EXPERT_ROWS
#define EXPERT_ROWS 0
#endif

struct Epilogue {
    void* out;             // [tokens, stride] of OUT_TYPE; if EXACT, int32 in the bits of floats
    const float* operand;  // the residual, the gate, or RoPE's angles
    const float* bias;
    u8* cache;
    const Step* step;  // without one, all `tokens` are live
    FIELD int tokens;
    FIELD int rows;
    FIELD int stride;
    FIELD int first_head;  // of this matrix, among the queries, keys and values
};

INLINE int live_tokens(const Epilogue& epi) { return epi.step ? epi.step->count : epi.tokens; }

// The first row of the expert that this row of the table names.
INLINE int expert_row(const Epilogue& epi, int token) {
    if (!EXPERT_ROWS) return 0;
    wait_for_inputs();
    return token < epi.step->count ? epi.step->rows[token].sequence * EXPERT_ROWS : 0;
}

INLINE int pair_row(u32 pair, int side) { return (pair / PAIR_GAP * 2 + side) * PAIR_GAP + pair % PAIR_GAP; }

// What `apply_epilogue` reads. Kernels fetch it early, or many at once, to hide the latency.
struct EpilogueInputs {
    float operand[2], bias[2];
    int slot;  // in the cache; or for an expert, the choice
};

// `token` is a live one.
INLINE EpilogueInputs load_epilogue_inputs(const Epilogue& epi, int token, int pair) {
    EpilogueInputs operands = {};
    UNROLLED(side, 2) {
        int row = min(pair_row(pair, side), epi.rows - 1);
        if (BIAS) operands.bias[side] = epi.bias[(EXPERT_ROWS ? epi.step->rows[token].sequence * EXPERT_ROWS : 0) + row];
        if (EPILOGUE == ADD || EPILOGUE == GATE)
            operands.operand[side] = epi.operand[(u64)token * epi.stride + row];
    }
    if (EXPERT_ROWS) operands.slot = epi.step->rows[token].token;
    if (EPILOGUE == ROPE_STORE) {
        Row own = epi.step->rows[token];
        float2 turn = ((const float2*)epi.operand)[own.position * PAIR_GAP + pair % PAIR_GAP];
        operands.operand[0] = turn.x, operands.operand[1] = turn.y, operands.slot = slot_of(own);
    }
    return operands;
}

constexpr int STORED_HEAD = CEIL_DIV(2 * PAIR_GAP, 16) * 16;

INLINE float2 apply_rope(float2 y, int head, const EpilogueInputs& operands) {
    float cos = operands.operand[0], sin = operands.operand[1];
    return head < QUERY_HEADS + KV_HEADS ? float2{y.x * cos - y.y * sin, y.y * cos + y.x * sin} : y;
}

INLINE void store_head(const Epilogue& epi, int token, int head, int element, float2 y, int slot) {
    if (head < QUERY_HEADS) {
        float* query = (float*)epi.out + (u64)token * epi.stride + head * 2 * PAIR_GAP + element;
        query[0] = y.x, query[PAIR_GAP] = y.y;
    } else {
#ifdef STAGED  // for `attention` to round and store
        u64 index = token * 2 * KV_HEADS + head - QUERY_HEADS;
#else
        u64 index = cache_line(slot, head - QUERY_HEADS, KV_HEADS);
#endif
        u16* line = (u16*)epi.cache + index * STORED_HEAD + element;
        line[0] = half_or_nan(y.x), line[PAIR_GAP] = half_or_nan(y.y);
    }
}

// For SPLIT, PART_0 to PART_3 are the widths of the parts.
INLINE void store_in_part(const Epilogue& epi, int token, int row, float y) {
#ifdef PART_0
    constexpr int SECOND = CEIL_DIV(PART_0, 64) * 64, THIRD = SECOND + CEIL_DIV(PART_1, 64) * 64;
    constexpr int FOURTH = THIRD + CEIL_DIV(PART_2, 64) * 64;
    int start = row < SECOND ? 0 : row < THIRD ? SECOND : row < FOURTH ? THIRD : FOURTH;
    int width = row < SECOND ? PART_0 : row < THIRD ? PART_1 : row < FOURTH ? PART_2 : PART_3;
    if (row - start < width) ((float*)epi.out)[start * epi.tokens + token * width + row - start] = y;
#endif
}

template <bool MAY_BE_OUTSIDE = true>
INLINE void apply_epilogue(const Epilogue& epi, int token, int pair, float2 sums, const EpilogueInputs& operands) {
    if (MAY_BE_OUTSIDE && pair_row(pair, 0) >= epi.rows) return;
    if (EXPERT_ROWS && operands.slot == NO_CHOICE) return;
    float y[2] = {sums.x, sums.y};
    if (BIAS)
        UNROLLED(side, 2) y[side] += operands.bias[side];
    u64 first = (u64)(EXPERT_ROWS ? operands.slot : token) * epi.stride;
    if (EPILOGUE == ROPE_STORE) {
        int head = epi.first_head + pair / PAIR_GAP;
        store_head(epi, token, head, pair % PAIR_GAP, apply_rope({y[0], y[1]}, head, operands), operands.slot);
    } else if (EPILOGUE == GATE_PAIRS) {
        store_float<OUT_TYPE>(epi.out, first + pair, gated(y[0], y[1]));
    } else {
        UNROLLED(side, 2)
            if (!MAY_BE_OUTSIDE || pair_row(pair, side) < epi.rows) {
                if (EPILOGUE == ADD) y[side] += operands.operand[side];
                if (EPILOGUE == ACTIVATE) y[side] = activate(y[side]);
                if (EPILOGUE == GATE) y[side] *= activate(operands.operand[side]);
                if (EPILOGUE == SPLIT) store_in_part(epi, token, pair_row(pair, side), y[side]);
                else store_float<OUT_TYPE>(epi.out, first + pair_row(pair, side), y[side]);
            }
    }
}

INLINE float add_sums(float a, float b) {
    return EXACT ? __uint_as_float(__float_as_uint(a) + __float_as_uint(b)) : a + b;
}
