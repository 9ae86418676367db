// Stands in for the kernels' own bulk_ptx.cuh. A copy happens only once it is waited for.
#pragma once
#include "ptx.cuh"

struct Barrier {
    struct {
        void* to;
        const void* from;
        u32 bytes;
    } copies[4];
    u32 count, expected, phase;
};

INLINE void init_barrier(Barrier* barrier) { *barrier = {}; }
INLINE void expect_bytes(Barrier* barrier, u32 bytes) { barrier->expected += bytes; }
INLINE void copy_bulk(void* to, const void* from, u32 bytes, Barrier* barrier) {
    barrier->copies[barrier->count++] = {to, from, bytes};
}

// All of a warp's lanes wait. It stops the process where a GPU would hang.
INLINE void wait_for_phase(Barrier* barrier, u32 phase) {
    __syncwarp();
    if (barrier->phase == phase + 1) return;
    if (barrier->phase++ != phase || !barrier->count) __builtin_trap();
    while (barrier->count) {
        auto copy = barrier->copies[--barrier->count];
        for (u32 i = 0; i < copy.bytes / 16; ++i) ((uint4*)copy.to)[i] = ((const uint4*)copy.from)[i];
        barrier->expected -= copy.bytes / 16 * 16;
    }
    if (barrier->expected) __builtin_trap();
}
