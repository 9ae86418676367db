// The 1-bit tensor-core instructions. They count the bits of a AND b: XOR is 7 times slower on
// Hopper, and the difference is two sums that are known beforehand.
// tests/emulator has the same functions in plain C++.
#pragma once
#include "ptx.cuh"

// counts [16, 8] += a [16, 256] times b [256, 8].
INLINE void count_256(u32 (&counts)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(counts[0]), "+r"(counts[1]), "+r"(counts[2]), "+r"(counts[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// counts [16, 8] += a [16, 128] times b [128, 8].
INLINE void count_128(u32 (&counts)[4], u32 a0, u32 a1, u32 b) {
    asm("mma.sync.aligned.m16n8k128.row.col.s32.b1.b1.s32.and.popc "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(counts[0]), "+r"(counts[1]), "+r"(counts[2]), "+r"(counts[3])
        : "r"(a0), "r"(a1), "r"(b));
}

// As `copy_async`, for 8 bytes.
INLINE void copy_8_async(void* to, const void* from, bool valid = true) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 8 : 0)
                 : "memory");
}

// As `load_once`, for one word.
INLINE u32 load_word_once(const u32* at) {
    u32 word;
    asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(word) : "l"(at) : "memory");
    return word;
}

#if __CUDA_ARCH__ == 900

// Rows of 16 bytes, one after another. The next 128 columns are `gap` bytes further on.
INLINE u64 describe(const void* rows, u32 gap) {
    return (shared_address(rows) & 0x3FFFF) >> 4 | (u64)(gap >> 4) << 16 | (u64)(128 >> 4) << 32;
}

INLINE void hold(u32& count) { asm volatile("" : "+r"(count)::"memory"); }

#define FOUR(i) "+r"(c[i][0]), "+r"(c[i][1]), "+r"(c[i][2]), "+r"(c[i][3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 1), FOUR(i + 2), FOUR(i + 3)
#define TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, " \
               "%" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define THIRTY TEN() TEN(1) TEN(2)
#define COUNT(n) "wgmma.mma_async.sync.aligned.m64n" #n "k256.s32.b1.b1.and.popc "

// c [64, 8 * OCTETS] += a [64, 256] times b [8 * OCTETS, 256] transposed.
template <int OCTETS>
INLINE void count_in_warpgroup(u32 (&c)[OCTETS][4], u64 a, u64 b) {
    if constexpr (OCTETS == 4) {
        asm volatile(COUNT(32) "{" TEN() "%10, %11, %12, %13, %14, %15}, %16, %17, 1;"
                     : SIXTEEN(0)
                     : "l"(a), "l"(b));
    } else if constexpr (OCTETS == 8) {
        asm volatile(COUNT(64) "{" THIRTY "%30, %31}, %32, %33, 1;"
                     : SIXTEEN(0), SIXTEEN(4)
                     : "l"(a), "l"(b));
    } else {
        static_assert(OCTETS == 16);
        asm volatile(COUNT(128) "{" THIRTY TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, %64, %65, 1;"
                     : SIXTEEN(0), SIXTEEN(4), SIXTEEN(8), SIXTEEN(12)
                     : "l"(a), "l"(b));
    }
}
#endif
