// Merges the parts of attention that was split along the context. A block does one head of a row.
#include "common.cuh"

KERNEL(THREADS) combine(const float* parts, const Step* step, float* out) {
    bool live = (int)blockIdx.y < step->count;
    let_next_start();
    wait_for_inputs();
    if (!live) return;
    u64 head = (u64)blockIdx.y * gridDim.x + blockIdx.x;
    parts += head * SPLITS * (HEAD_SIZE + 2);
    float values[SPLITS], sum = 0;
    UNROLLED(i, SPLITS) values[i] = parts[i * (HEAD_SIZE + 2) + min(THREAD, HEAD_SIZE - 1)];
    float2 own =
        LANE < SPLITS ? *(const float2*)(parts + LANE * (HEAD_SIZE + 2) + HEAD_SIZE) : float2{-1e30f, 0};
    float share = fast_exp2(own.x - across_lanes<32>(own.x, Max()));
    share /= across_lanes<32>(share * own.y, Sum());
    UNROLLED(i, SPLITS) sum += values[i] * __shfl_sync(ALL_LANES, share, i);
    if (THREAD < HEAD_SIZE) out[head * HEAD_SIZE + THREAD] = sum;
}
