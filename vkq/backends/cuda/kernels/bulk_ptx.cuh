// Hopper's bulk copies. They pass by the queue of loads, so they delay no other kernel on the processor.
// tests/support/emulator has the same functions in plain C++.
#pragma once
#include "ptx.cuh"

// An mbarrier. Each of its phases ends when the bytes that one thread expects have arrived.
struct Barrier {
    u64 state;
};

INLINE void init_barrier(Barrier* barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(barrier)) : "memory");
}

INLINE void expect_bytes(Barrier* barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Whole 16-byte pieces that are read once, so L2 lets them go first.
INLINE void copy_bulk(void* to, const void* from, u32 bytes, Barrier* barrier) {
    asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy;}"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}

INLINE void wait_for_phase(Barrier* barrier, u32 phase) {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
                 :
                 : "r"(shared_address(barrier)), "r"(phase % 2)
                 : "memory");
}
