// Stands in for the kernels' own ptx.cuh, following the PTX manual.
#pragma once
#include "cuda.h"

#define INLINE static inline
#define KERNEL(...) static void

INLINE u8* dynamic_shared() { return shared_memory; }
INLINE void wait_for_inputs() { has_waited = true; }
INLINE void let_next_start() {}
INLINE float from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
INLINE u16 to_half(float value) { return __builtin_bit_cast(u16, (_Float16)value); }
INLINE u32 to_halves(float low, float high) { return to_half(low) | (u32)to_half(high) << 16; }
INLINE u32 select_bits(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }
INLINE float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }
INLINE float fast_exp2(float x) { return __builtin_exp2f(x); }
INLINE uint4 load_once(const uint4* at) { return *at; }

INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
    auto one = [&](int shift) { return from_half(a >> shift) * from_half(b >> shift) + from_half(c >> shift); };
    return to_halves(one(0), one(16));
}

// A nibble's top bit asks for the sign of the byte that it picks.
INLINE u32 look_up_bytes(u32 low, u32 high, u32 nibbles) {
    u32 picked = __byte_perm(low, high, nibbles), out = 0;
    for (int i = 0; i < 4; ++i) {
        u8 byte = picked >> 8 * i;
        out |= (u32)(nibbles >> 4 * i & 8 ? byte / 128 * 255 : byte) << 8 * i;
    }
    return out;
}

INLINE u32 subtract_halves(u32 a, u32 b) { return fma_halves(b, to_halves(-1, -1), a); }

INLINE int dot_u8_s8(u32 a, u32 b, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (u8)(a >> i) * (signed char)(b >> i);
    return sum;
}

INLINE void prefetch(const void* at, u32 bytes) {
    if ((u64)at % 16 || bytes % 16) __builtin_trap();
    *(const volatile u8*)at, ((const volatile u8*)at)[bytes - 1];
}

// A copy happens as late as it may, so that a missing wait shows.
INLINE void copy_async(void* to, const void* from, bool valid = true) {
    own_copies->pending[own_copies->count++] = {to, valid ? from : nullptr, own_copies->committed};
}

INLINE void commit_copies() { ++own_copies->committed; }

template <int PENDING>
INLINE void wait_for_copies() {
    int left = 0;
    for (int i = 0; i < own_copies->count; ++i) {
        Copy copy = own_copies->pending[i];
        if (copy.group >= own_copies->committed - PENDING)
            own_copies->pending[left++] = copy;
        else
            *(uint4*)copy.to = copy.from ? *(const uint4*)copy.from : uint4{};
    }
    own_copies->count = left;
}

INLINE void load_matrices(u32 (&to)[4], const void* row) {
    Lanes<uint4> rows(*(const uint4*)row);
    int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; ++i) to[i] = ((const u32*)&rows[8 * i + lane / 4])[lane % 4];
}

INLINE void load_matrices_transposed(u32 (&to)[4], const void* row) {
    Lanes<uint4> rows(*(const uint4*)row);
    int lane = threadIdx.x % 32;
    auto element = [&](int row) -> u32 { return ((const u16*)&rows[row])[lane / 4]; };
    for (int i = 0; i < 4; ++i)
        to[i] = element(8 * i + lane % 4 * 2) | element(8 * i + lane % 4 * 2 + 1) << 16;
}

// Every m16n8 instruction lays out its words alike. `add(a, b, sum)` multiplies one of each.
template <typename T, typename Add>
INLINE void mma(T (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, Add add) {
    struct Words {
        u32 a[4], b[2];
    };
    Lanes<Words> lanes({{a[0], a[1], a[2], a[3]}, {b0, b1}});
    int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 8; ++k)
            sums[i] = add(lanes[lane / 4 * 4 + k % 4].a[k / 4 * 2 + i / 2],
                          lanes[(lane % 4 * 2 + i % 2) * 4 + k % 4].b[k / 4], sums[i]);
}

template <bool IS_SIGNED>
static __attribute__((noinline)) void mma_bytes(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    mma(sums, a, b0, b1, [](u32 a, u32 b, int sum) {
        return dot_u8_s8(a, b, sum) - (IS_SIGNED ? 2 * dot_u8_s8(a & 0x80808080u, b, 0) : 0);
    });
}

INLINE void mma_f16(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    mma(sums, a, b0, b1, [](u32 a, u32 b, float sum) {
        return sum + from_half(a) * from_half(b) + from_half(a >> 16) * from_half(b >> 16);
    });
}

// A warpgroup's product is done at once, so waiting for it is not checked.
INLINE void publish_shared() {}
INLINE void begin_products() {}
INLINE void commit_products() {}
template <int PENDING>
INLINE void wait_for_products() {}
INLINE void hold(int&) {}
INLINE void hold(float&) {}
template <int SIZE>
INLINE u64 describe_lines(const void* lines) {
    return ((const u8*)lines - shared_memory) / 16 | (u64)SIZE << 32;
}

// This lane's word of one of the two pieces of a line in an octet.
INLINE u32 described_word(u64 b, int octet, int piece) {
    u32 line_bytes = b >> 32, lane = threadIdx.x % 32;
    u32 at = 16 * ((u32)b + piece) + (8 * octet + lane / 4) * line_bytes + lane % 4 * 4;
    return *(const u32*)(shared_memory + (at ^ (at >> 3 & (line_bytes - 16))));
}

template <bool IS_SIGNED>
static __attribute__((noinline)) void warpgroup_mma_bytes(int (&sums)[8][4], const u32 (&a)[4], u64 b,
                                                          bool add) {
    for (int octet = 0; octet < 8; ++octet) {
        for (int& sum : sums[octet]) sum *= add;
        mma_bytes<IS_SIGNED>(sums[octet], a, described_word(b, octet, 0), described_word(b, octet, 1));
    }
}

template <int COUNT>
static __attribute__((noinline)) void warpgroup_mma_halves(float (&sums)[COUNT][4], const u32 (&a)[4], u64 b) {
    for (int octet = 0; octet < COUNT; ++octet)
        mma_f16(sums[octet], a, described_word(b, octet, 0), described_word(b, octet, 1));
}
