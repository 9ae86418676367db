// Stands in for the kernels' own bits_ptx.cuh, following the PTX manual.
#pragma once
#include "ptx.cuh"

INLINE void count_256(u32 (&counts)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    mma(counts, a, b0, b1, [](u32 a, u32 b, u32 count) { return count + __popc(a & b); });
}

INLINE void count_128(u32 (&counts)[4], u32 a0, u32 a1, u32 b) { count_256(counts, {a0, a1, 0, 0}, b, 0); }
INLINE void copy_8_async(void* to, const void* from, bool valid = true) {
    *(uint2*)to = valid ? *(const uint2*)from : uint2{};
}
INLINE u32 load_word_once(const u32* at) { return *at; }

INLINE u64 describe(const void* rows, u32 gap) {
    return ((const u8*)rows - shared_memory) / 16 | (u64)(gap / 16) << 16;
}
INLINE void hold(u32&) {}

template <int OCTETS>
static __attribute__((noinline)) void count_in_warpgroup(u32 (&c)[OCTETS][4], u64 a, u64 b) {
    auto word = [](u64 operand, int row, int k) {
        return ((const u32*)shared_memory)[4 * (operand % 65536 + row + k / 4 * (operand >> 16)) + k % 4];
    };
    int lane = threadIdx.x % 32, token = threadIdx.x / 32 % 4 * 16 + lane / 4;
    for (int j = 0; j < OCTETS; ++j)
        for (int e = 0; e < 4; ++e)
            for (int k = 0; k < 8; ++k)
                c[j][e] += __popc(word(a, token + e / 2 * 8, k) & word(b, 8 * j + lane % 4 * 2 + e % 2, k));
}
