// The chunked delta rule for one run, on f16 tensor cores. A warp keeps 16 columns of one head's state as
// sums, transposed, so that every result is the left operand of the next product without moving.
#include "delta.cuh"

constexpr int COLUMNS = THREADS / 2, STEPS = KEY_SIZE / 16;

struct alignas(16) Stage {  // lines are padded to spread them over the banks
    u16 lines[2 * CHUNK_ROWS][KEY_SIZE + 8];  // queries, then keys
    u16 mixers[2 * CHUNK_ROWS][CHUNK_ROWS + 8];
    float decays[CHUNK_ROWS], values[CHUNK_ROWS][COLUMNS + 4];
};

using Tile = float[2][4];  // 16 columns by 16 rows or keys

INLINE void narrow(u32 (&a)[4], const Tile& tile) {
    UNROLLED(i, 4) a[i] = to_halves(tile[i / 2][i % 2 * 2], tile[i / 2][i % 2 * 2 + 1]);
}

// Adds `a` times a square of halves, which is stored with one line for each of a's elements if `BY_INPUT`.
template <bool BY_INPUT, int SIZE>
INLINE void add_product(Tile& sums, const u32 (&a)[4], const u16 (*lines)[SIZE], int first) {
    const u16* own = lines[LANE % 8 + LANE / 16 * 8] + first + LANE / 8 % 2 * 8;
    u32 b[4];
    if (BY_INPUT) load_matrices_transposed(b, own);
    else load_matrices(b, own);
    UNROLLED(n, 2) mma_f16(sums[n], a, b[BY_INPUT ? n : 2 * n], b[BY_INPUT ? n + 2 : 2 * n + 1]);
}

KERNEL(THREADS) delta_scan(const float* source, const Chunk* chunks, const Step* step, const Plan* plans, float* matrices,
                           float* out) {
    __shared__ Stage stages[3];
    int head = blockIdx.x / (VALUE_SIZE / COLUMNS), first_column = blockIdx.x % (VALUE_SIZE / COLUMNS) * COLUMNS, row = 0;
    let_next_start();
    wait_for_inputs();
    Run run;
    for (int i = 0;; ++i, chunks += chunks_of(run), row += run.rows) {
        if (row >= step->count) return;
        run = run_from(step, plans, row);
        if (i == blockIdx.y) break;
    }
    int count = chunks_of(run);
    auto request = [&](int index) {
        if (index < count) {
            Stage& to = stages[index % 3];
            const uint4* lines = (const uint4*)chunks[index].heads[key_head_of(head)];
            const uint4* mixers = (const uint4*)&chunks[index].mixers[head];
            int2 span = span_of(run, index);
            const float* values = source + (u64)(row + span.x) * SOURCE_WIDTH + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + first_column;
            UNROLLED(pass, CEIL_DIV(4 * KEY_SIZE, THREADS))
                if (int i = pass * THREADS + THREAD; i < 4 * KEY_SIZE) copy_async(to.lines[i / (2 * STEPS)] + i % (2 * STEPS) * 8, lines + i);
            for (int i = THREAD; i < 68; i += THREADS)
                copy_async(i < 64 ? (void*)(to.mixers[i / 2] + i % 2 * 8) : to.decays + (i - 64) * 4, mixers + i);
            UNROLLED(pass, 2) {
                int t = pass * 8 + THREAD / (COLUMNS / 4), column = THREAD % (COLUMNS / 4) * 4;
                copy_async(to.values[t] + column, values + min(t, span.y - 1) * SOURCE_WIDTH + column, t < span.y);
            }
        }
        commit_copies();
    };
    UNROLLED(index, 2) request(index);

    // Element i of half n of a tile is in this column, and in this row or key.
    auto column_of = [](int i) { return 16 * WARP + LANE / 4 + i / 2 * 8; };
    auto row_of = [](int n, int i) { return 8 * n + LANE % 4 * 2 + i % 2; };
    auto stored = [&](int slot, int k, int n, int i) -> float2& {
        u64 line = (((u64)slot * VALUE_HEADS + head) * STEPS + k) * VALUE_SIZE + first_column + column_of(i);
        return *(float2*)(matrices + 16 * line + row_of(n, i));
    };
    Tile state[STEPS] = {};
    auto store = [&](int slot) {
        UNROLLED(k, STEPS) UNROLLED(n, 2) UNROLLED(i, 2) stored(slot, k, n, 2 * i) = {state[k][n][2 * i], state[k][n][2 * i + 1]};
    };
    if (run.position > 0)
        UNROLLED(k, STEPS) UNROLLED(n, 2) UNROLLED(i, 2) {
            float2 pair = stored(run.source, k, n, 2 * i);
            state[k][n][2 * i] = pair.x, state[k][n][2 * i + 1] = pair.y;
        }

#pragma unroll 1
    for (int index = 0; index < count; ++index) {
        wait_for_copies<1>();
        __syncthreads();
        request(index + 2);
        const Stage& own = stages[index % 3];
        Tile residuals = {}, outputs = {}, updates = {};
        u32 a[4];
        UNROLLED(k, STEPS) {
            narrow(a, state[k]);
            add_product<false>(outputs, a, own.lines, 16 * k);
            add_product<false>(residuals, a, own.lines + CHUNK_ROWS, 16 * k);
        }
        UNROLLED(n, 2) UNROLLED(i, 4) {
            float decay = own.decays[row_of(n, i)];
            residuals[n][i] = own.values[row_of(n, i)][column_of(i)] - decay * residuals[n][i];
            outputs[n][i] *= decay;
        }
        narrow(a, residuals);
        add_product<true>(updates, a, own.mixers, 0);
        add_product<true>(outputs, a, own.mixers + CHUNK_ROWS, 0);
        narrow(a, updates);
        UNROLLED(k, STEPS) {
            UNROLLED(n, 2) UNROLLED(i, 4) state[k][n][i] *= own.decays[CHUNK_ROWS - 1];
            add_product<true>(state[k], a, own.lines + CHUNK_ROWS, 16 * k);
        }
        int2 span = span_of(run, index);
        float* first = out + ((u64)(row + span.x) * VALUE_HEADS + head) * VALUE_SIZE + first_column;
        UNROLLED(n, 2) UNROLLED(i, 4)
            if (row_of(n, i) < span.y) first[row_of(n, i) * VALUE_HEADS * VALUE_SIZE + column_of(i)] = outputs[n][i] * rsqrtf(KEY_SIZE);
        if (span.x + span.y == run.snapshot_rows) store(run.snapshot);
    }
    store(run.target);
}
