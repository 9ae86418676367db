// The RoPE and store epilogue as a kernel of its own. It sees whole heads, as their norms and an
// 8-bit cache need. A warp does one head of one token.
#include "epilogue.cuh"

#ifndef NORM_VALUES
#define NORM_VALUES false
#endif

constexpr int OWN = CEIL_DIV(PAIR_GAP, 32);

KERNEL(THREADS) rope_store(const float* sums, const float* gains, float eps, float* cache_scales, Epilogue epi) {
    int token = blockIdx.y, index = blockIdx.x * (THREADS / 32) + WARP, head = epi.first_head + index;
    bool live = token < live_tokens(epi) && index * 2 * PAIR_GAP < epi.rows;
    let_next_start();
    wait_for_inputs();
    if (!live) return;

    float2 y[OWN] = {};
    float squares = 0, largest = 1e-20f;
    UNROLLED(i, OWN)
        if (i * 32 + LANE < PAIR_GAP) {
            const float* at = sums + (u64)token * epi.rows + index * 2 * PAIR_GAP + i * 32 + LANE;
            y[i] = {at[0], at[PAIR_GAP]};
            squares += y[i].x * y[i].x + y[i].y * y[i].y;
        }
    float factor = inverse_rms(across_lanes<32>(squares, Sum()) / (2 * PAIR_GAP), eps);
    int slot = slot_of(epi.step->rows[token]);
    bool to_bytes = cache_scales && head >= QUERY_HEADS;
    UNROLLED(i, OWN)
        if (int element = i * 32 + LANE; element < PAIR_GAP) {
            if (gains && (NORM_VALUES || head < QUERY_HEADS + KV_HEADS)) {
                const float* gain = gains + (head < QUERY_HEADS ? 0 : 2 * PAIR_GAP) + element;
                if (NORM_VALUES && head >= QUERY_HEADS + KV_HEADS) gain += 2 * PAIR_GAP;
                y[i] = {y[i].x * factor * gain[0], y[i].y * factor * gain[PAIR_GAP]};
            }
            y[i] = apply_rope(y[i], head, load_epilogue_inputs(epi, token, element));
            if (!to_bytes) store_head(epi, token, head, element, y[i], slot);
            y[i] = {from_half(half_or_nan(y[i].x)), from_half(half_or_nan(y[i].y))};
            largest = max_or_nan(largest, max_or_nan(fabsf(y[i].x), fabsf(y[i].y)));
        }
    if (!to_bytes) return;

    float scale = across_lanes<32>(largest, Max()) / 127;
    u64 line = cache_line(slot, head - QUERY_HEADS, KV_HEADS);
    if (LANE == 0) cache_scales[line] = scale;
    UNROLLED(i, OWN)
        if (i * 32 + LANE < PAIR_GAP) {
            u8* at = epi.cache + line * STORED_HEAD + i * 32 + LANE;
            at[0] = __float_as_uint(y[i].x / scale + MAGIC);
            at[PAIR_GAP] = __float_as_uint(y[i].y / scale + MAGIC);
        }
}
