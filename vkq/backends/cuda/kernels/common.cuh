// What the kernels of a model share. The host gives each kernel its constants as macros.
#pragma once
#include "ptx.cuh"

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define THREAD ((int)threadIdx.x)
#define LANE (THREAD & 31)
#define WARP (THREAD >> 5)
#define FIELD alignas(8)  // of a structure that is an argument: the host gives each eight bytes

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int PAGE = 64;  // positions in a page of the KV cache
constexpr int F32 = 0, F16 = 1, I8 = 2, BF16 = 3;

// Added to a float, this rounds it and leaves the integer in the low bits; and the reverse. Both
// are much cheaper than a conversion.
constexpr float MAGIC = 12582912.0f;
constexpr int MAGIC_BITS = 0x4b400000;

struct alignas(16) Row {
    int token, sequence, position;
    int slot;  // page * PAGE + position % PAGE
};

// A step is recorded for a fixed number of rows, of which the first `count` are live. Only its
// last kernel changes it, so the others may read it before `wait_for_inputs`.
struct Step {
    int count;
    Row rows[1 << 17];  // of which only the live ones need exist
};

// In a table of experts' rows, `token` counts all tokens' choices, and `sequence` is the expert.
// Unlike a step, a table must be waited for.
constexpr int NO_CHOICE = -1;  // such a row fills up a tile

// The row's slot in a layer's cache. A sliding layer may have a ring of pages for each sequence.
INLINE int slot_of(const Row& row) {
#ifdef RING_PAGES
    return row.sequence * RING_PAGES * PAGE + (u32)row.position % (RING_PAGES * PAGE);
#else
    return row.slot;
#endif
}

// Where a key, or from head KV_HEADS on a value, lies among the lines of a layer's cache.
INLINE u64 cache_line(int slot, int head, int kv_heads) {
    return ((u64)(slot / PAGE) * 2 * kv_heads + head) * PAGE + slot % PAGE;
}

template <int TYPE>
INLINE float load_float(const void* data, u64 index) {
    if (TYPE == F16) return from_half(((const u16*)data)[index]);
    if (TYPE == BF16) return __uint_as_float((u32)((const u16*)data)[index] << 16);
    if (TYPE == I8) return ((const signed char*)data)[index];
    return ((const float*)data)[index];
}

template <int TYPE>
INLINE void store_float(void* data, u64 index, float value) {
    if (TYPE == F16)
        ((u16*)data)[index] = to_half(value);
    else
        ((float*)data)[index] = value;
}

// `result`, or NaN if `source` is not finite. An overflow must reach the logits, to be reported.
INLINE float nan_unless_finite(float result, float source) { return result + 0.0f * source; }

// A norm's factor. Squares that overflowed would make it 0, and the result plausible.
INLINE float inverse_rms(float mean_square, float eps) {
    return nan_unless_finite(rsqrtf(mean_square + eps), mean_square);
}

// A half, or NaN if it is out of range. A softmax would ignore a key whose infinity makes its
// score negative.
INLINE u16 half_or_nan(float value) { return fabsf(value) < 65520.0f ? to_half(value) : 0x7e00; }

// cap * tanh(x / cap), but NaN for an infinity.
INLINE float soft_cap(float x, float cap) {
    float decay = fast_exp2(fabsf(x) * (-2 * 1.44269504089f / cap));
    return nan_unless_finite((x < 0 ? -cap : cap) * __fdividef(1 - decay, 1 + decay), x);
}

// Over each aligned run of COUNT lanes.
template <int COUNT, typename T, typename Join>
INLINE T across_lanes(T value, Join join) {
#pragma unroll
    for (int gap = 1; gap < COUNT; gap *= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, gap));
    return value;
}

// Joining zero must change nothing.
template <typename T, typename Join>
INLINE T across_threads(T value, Join join) {
    __shared__ T parts[32];
    value = across_lanes<32>(value, join);
    if (LANE == 0) parts[WARP] = value;
    __syncthreads();
    constexpr int WARPS = THREADS / 32, SPREAD = WARPS <= 4 ? 4 : WARPS <= 8 ? 8 : WARPS <= 16 ? 16 : 32;
    value = across_lanes<SPREAD>(LANE % SPREAD < WARPS ? parts[LANE % SPREAD] : T(), join);
    __syncthreads();
    return value;
}

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    __device__ float operator()(float a, float b) const { return max_or_nan(a, b); }
    __device__ u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

// The Hadamard transform, not normalized, of the COUNT values that each of SPREAD lanes holds.
template <int SPREAD, int COUNT>
INLINE void rotate(float (&x)[COUNT]) {
#pragma unroll
    for (int gap = 1; gap < COUNT; gap *= 2) {
        UNROLLED(i, COUNT)
            if (!(i & gap)) {
                float other = x[i | gap];
                x[i | gap] = x[i] - other;
                x[i] += other;
            }
    }
#pragma unroll
    for (int gap = 1; gap < SPREAD; gap *= 2) {
        float own = THREAD & gap ? -1.0f : 1.0f;
        UNROLLED(i, COUNT) x[i] = own * x[i] + __shfl_xor_sync(ALL_LANES, x[i], gap);
    }
}
