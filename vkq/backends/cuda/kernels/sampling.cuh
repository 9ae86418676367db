// Shared by the kernels that sample and score. They follow vkq/backends/numpy/sampler.py.
#pragma once
#include "common.cuh"

constexpr int CHUNK = 256;  // logits under one summary
constexpr u32 INFINITE_KEY = 0xff800000u;
constexpr u32 MASKED_KEY = 0x00800000u;  // of the lowest finite float, which a grammar gives

struct Settings {
    float temperature;
    u32 top_k;
    float top_p, log_min_p, repeat_penalty;
    u32 seed;
};

struct alignas(16) Summary {
    u64 best;    // the chunk's largest logit, ranked
    float mass;  // the sum of exp(logit - largest)
};

struct Sampler {
    const Settings* settings;
    const int* pages;
    FIELD int pages_per_sequence;
    FIELD int vocabulary;
};

INLINE int slot_of(const Sampler& sampler, int sequence, int position) {
    int page = min(position / PAGE, sampler.pages_per_sequence - 1);
    return sampler.pages[sequence * sampler.pages_per_sequence + page] * PAGE + position % PAGE;
}

// Keys are integers that sort as their floats do.
INLINE u32 key_of(float x) {
    u32 bits = __float_as_uint(x);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

INLINE float float_of(u32 key) { return __uint_as_float(key >= 0x80000000u ? key & 0x7fffffffu : ~key); }

// Whether a logit is finite and not masked.
INLINE bool is_ordinary(float x) { return (__float_as_uint(x) & 0x7fffffffu) < 0x7f7fffffu; }

// The larger key ranks higher, and of equal ones the lower token.
INLINE u64 ranked(u32 key, u32 token) { return (u64)key << 32 | ~token; }
INLINE u32 key_in(u64 rank) { return rank >> 32; }
INLINE u32 token_in(u64 rank) { return ~(u32)rank; }

// Each thread of a block brings one logit, unless its token is past the vocabulary.
INLINE Summary summarize(float x, int token, bool real) {
    bool finite = (__float_as_uint(x) & 0x7f800000u) != 0x7f800000u;
    u64 best = across_threads(real ? ranked(finite ? key_of(x) : INFINITE_KEY, token) : 0, Max());
    float mass = across_threads(real ? expf(x - float_of(key_in(best))) : 0.0f, Sum());
    return {best, mass};
}
