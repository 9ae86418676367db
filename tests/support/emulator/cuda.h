// The part of CUDA C++ that the kernels use. It includes no library, so that it compiles quickly.
#pragma once
#include "threads.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __align__(n) alignas(n)

struct alignas(8) uint2 {
    u32 x, y;
};
struct alignas(8) int2 {
    int x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) uint4 {
    u32 x, y, z, w;
};
struct alignas(16) int4 {
    int x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

#define __float_as_uint(x) __builtin_bit_cast(u32, (float)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (u32)(x))
#define __int_as_float __uint_as_float
#define __ffs __builtin_ffs
#define __popc __builtin_popcount
#define __syncthreads meet_block
#define expf __builtin_expf
#define fabsf __builtin_fabsf
#define floorf __builtin_floorf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define logf __builtin_logf
#define rintf __builtin_rintf
#define sqrtf __builtin_sqrtf

template <typename T>
T min(T a, T b) {
    return a < b ? a : b;
}
template <typename T>
T max(T a, T b) {
    return a > b ? a : b;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> (shift & 31); }

inline u32 __byte_perm(u32 low, u32 high, u32 picks) {
    u32 out = 0;
    for (int i = 0; i < 4; ++i) out |= (((u64)high << 32 | low) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
    return out;
}

template <typename T>
T atomicAdd(T* at, T more) {
    T old = *at;
    *at += more;
    return old;
}

// What every lane of the warp passed.
template <typename T>
struct Lanes {
    static_assert(sizeof(T) <= 64);
    const u8* offers;
    explicit Lanes(const T& own) : offers(meet_warp(&own, sizeof(T))) {}
    const T& operator[](int lane) const { return *(const T*)(offers + 64 * (lane & 31)); }
};

inline void __syncwarp() { Lanes<int>(0); }
template <typename T>
T __shfl_sync(u32, T value, int lane) {
    return Lanes<T>(value)[lane];
}
template <typename T>
T __shfl_xor_sync(u32, T value, int gap) {
    return Lanes<T>(value)[threadIdx.x ^ gap];
}

template <typename T>
T __reduce_add_sync(u32, T value) {
    Lanes<T> lanes(value);
    T sum = 0;
    for (int lane = 0; lane < 32; ++lane) sum += lanes[lane];
    return sum;
}

inline u32 __reduce_max_sync(u32, u32 value) {
    Lanes<u32> lanes(value);
    for (int lane = 0; lane < 32; ++lane) value = max(value, lanes[lane]);
    return value;
}

inline u32 __ballot_sync(u32 mask, bool vote) {
    return __reduce_add_sync(mask, (u32)vote << threadIdx.x % 32);
}

// Calls a kernel with arguments as the driver takes them.
template <typename... Given>
void call_with(void (*kernel)(Given...), void** parameters) {
    struct InOrder {  // braces evaluate from left to right
        InOrder(void (*kernel)(Given...), Given... given) { kernel(given...); }
    };
    InOrder{kernel, *(Given*)*parameters++...};
}
