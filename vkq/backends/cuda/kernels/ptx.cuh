// Every instruction that needs inline PTX. NVRTC comes without CUDA's headers.
// tests/support/emulator has the same functions in plain C++.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE static __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void

INLINE u8* dynamic_shared() {
    extern __shared__ __align__(1024) u8 dynamic_bytes[];
    return dynamic_bytes;
}

// Programmatic dependent launch. Before the wait, a kernel may read nothing that has been written
// since the last launch that was not early, as any number of kernels may still be ahead of it.
INLINE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE u32 to_halves(float low, float high) {
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

INLINE u32 subtract_halves(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// sum + the dot product of four unsigned bytes and four signed ones.
INLINE int dot_u8_s8(u32 a, u32 b, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// The bits of `a` where the mask is set, and those of `b` elsewhere.
INLINE u32 select_bits(u32 mask, u32 a, u32 b) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(a), "r"(b), "r"(mask));
    return bits;
}

// For each of the four low nibbles, one of eight bytes that are under 128; or from 8 on, zero.
INLINE u32 look_up_bytes(u32 low, u32 high, u32 nibbles) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(nibbles) : "r"(low), "r"(high));
    return nibbles;
}

// Unlike fmaxf it keeps a NaN, which a scale then carries past the rounding to integers.
INLINE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Asks for whole 16-byte pieces to be brought into L2. Only an early start makes that pay.
INLINE void prefetch(const void* at, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(bytes));
#endif
}

// For data that is read once, past L1. The assembler would move a read-only load below the wait.
INLINE uint4 load_once(const uint4* at) {
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(at)
                 : "memory");
    return v;
}

INLINE u32 shared_address(const void* at) { return (u32)__cvta_generic_to_shared(at); }

// Starts to copy 16 bytes to shared memory, or zeros if the source is not `valid`.
INLINE void copy_async(void* to, const void* from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most PENDING of this thread's committed groups are under way.
template <int PENDING>
INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane 8i + r gives the address of row r of matrix i.
INLINE void load_matrices(u32 (&to)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

INLINE void load_matrices_transposed(u32 (&to)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// sums [16, 8] += a [16, 16] times b [16, 8], in f16 with f32 sums.
INLINE void mma_f16(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sums [16, 8] += a [16, 32] times b [32, 8], in bytes. Those of `b` are signed.
template <bool IS_SIGNED>
INLINE void mma_bytes(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                           \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 "            \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (IS_SIGNED) MMA("s8");
    else MMA("u8");
#undef MMA
}

// Hopper's warpgroup instructions: four warps multiply together, while their threads go on.
#if __CUDA_ARCH__ == 900

INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on a sum across the calls above.
INLINE void hold(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
INLINE void hold(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// Lines of SIZE, 64 or 128, with their pieces swizzled. Adding n moves on by 16 n bytes.
template <int SIZE>
INLINE u64 describe_lines(const void* lines) {
    return (shared_address(lines) & 0x3ffff) >> 4 | 1 << 16 | (u64)(SIZE / 2) << 32 | (u64)(128 / SIZE) << 62;
}

// As `mma_bytes`, for the 64 columns that are lines of `b`. Without `add` it starts from zero.
template <bool IS_SIGNED>
INLINE void warpgroup_mma_bytes(int (&s)[8][4], const u32 (&a)[4], u64 b, bool add) {
#define OCTET(i) "+r"(s[i][0]), "+r"(s[i][1]), "+r"(s[i][2]), "+r"(s[i][3])
#define MMA(type)                                                                                  \
    asm volatile("{.reg .pred add; setp.ne.b32 add, %37, 0;\n"                                     \
                 "wgmma.mma_async.sync.aligned.m64n64k32.s32." type ".s8 {%0, %1, %2, %3, %4, "    \
                 "%5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
                 "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, add;}" \
                 : OCTET(0), OCTET(1), OCTET(2), OCTET(3), OCTET(4), OCTET(5), OCTET(6), OCTET(7)  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)add))
    if constexpr (IS_SIGNED) MMA("s8");
    else MMA("u8");
#undef MMA
#undef OCTET
}

// As `mma_f16`, for the 64 or 128 columns that are lines of `b`.
template <int COUNT>
INLINE void warpgroup_mma_halves(float (&s)[COUNT][4], const u32 (&a)[4], u64 b) {
#define OCTET(i) "+f"(s[i][0]), "+f"(s[i][1]), "+f"(s[i][2]), "+f"(s[i][3])
    if constexpr (COUNT == 8)
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
                     "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                     "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
                     "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                     : OCTET(0), OCTET(1), OCTET(2), OCTET(3), OCTET(4), OCTET(5), OCTET(6), OCTET(7)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    else
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
                     "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                     "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
                     "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
                     "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
                     "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                     : OCTET(0), OCTET(1), OCTET(2), OCTET(3), OCTET(4), OCTET(5), OCTET(6), OCTET(7),
                       OCTET(8), OCTET(9), OCTET(10), OCTET(11), OCTET(12), OCTET(13), OCTET(14), OCTET(15)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
#undef OCTET
}

#endif
