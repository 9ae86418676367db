// The gated delta rule, for one run of rows. A block keeps COLUMNS columns of one head's state in
// registers, LANES threads to a column, and takes CHUNK rows' inputs through shared memory.
// With TAPS, a run is one row and a block has the whole head. It then also does the convolution
// before the rule, and the gated norm after it.
#include "functions.cuh"
#include "runs.cuh"

constexpr int LANES = 4, OWN = KEY_SIZE / 4 / LANES;
constexpr int LINE = 2 * KEY_SIZE + COLUMNS;  // a row's query, its key, and these columns of its value
constexpr int SOURCE_WIDTH = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE;
constexpr int SHARING = VALUE_HEADS / KEY_HEADS;
constexpr int PASSES = CEIL_DIV(CHUNK * LINE / 4, THREADS);

struct Parts {  // of the state's buffer, in floats
    FIELD int taps_at;
    FIELD int inputs_at;
    FIELD int rates_at;
    FIELD int gains_at;
    FIELD int matrices_at;
};

struct Scalars {
    float decay, beta, query_factor, key_factor, query_dot_key;
};

INLINE float dot(float4 a, float4 b, float sum) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum)))); }

// log(1 + small) loses the slowest heads' decay to rounding, so that has a series.
INLINE float softplus(float x) {
    float small = expf(-fabsf(x));
    return fmaxf(x, 0.0f) + (small < 0.02f ? small * (1 - small * (0.5f - small * (1.0f / 3))) : logf(1 + small));
}

KERNEL(THREADS) gated_delta(const float* source, const float* betas, const float* alphas, const float* gates,
                            const Step* step, const Plan* plans, float* state, Parts parts, float* out, float eps) {
    __shared__ float4 lines[CHUNK][LINE / 4];
    __shared__ Scalars scalars[CHUNK];
    int head = blockIdx.x / (VALUE_SIZE / COLUMNS), first_column = blockIdx.x % (VALUE_SIZE / COLUMNS) * COLUMNS;
    int key_head = TILED ? head % KEY_HEADS : head / SHARING, column = THREAD / LANES, lane = THREAD % LANES;
    int row = TAPS ? blockIdx.y : 0;
    if (!TAPS)
        for (int i = 0; i < (int)blockIdx.y && row < step->count; ++i) row += run_from(step, plans, row).rows;
    bool live = row < step->count;
    Run run = live ? run_from(step, plans, row) : Run{};
    if (TAPS) run.rows = 1;

    // Where an element of a line lies in a row of the source.
    auto channel = [&](int index) {
        if (index < 2 * KEY_SIZE) return (index / KEY_SIZE * KEY_HEADS + key_head) * KEY_SIZE + index % KEY_SIZE;
        return 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + first_column + index - 2 * KEY_SIZE;
    };
    auto stored = [&](int slot, int i) -> float4& {
        u64 quad = ((((u64)slot * VALUE_HEADS + head) * OWN + i) * VALUE_SIZE + first_column) * LANES + THREAD;
        return ((float4*)(state + parts.matrices_at))[quad];
    };
    float4 matrix[OWN] = {};
    if (run.position > 0) UNROLLED(i, OWN) matrix[i] = stored(run.source, i);
    float rate = state[parts.rates_at + 2 * head], bias = state[parts.rates_at + 2 * head + 1];
    float gain = TAPS ? state[parts.gains_at + column] : 0.0f;
    let_next_start();
    wait_for_inputs();
    if (!live) return;

    // Each chunk's inputs are requested while the chunk before it runs.
    float4 requested[PASSES];
    float a, b;
    auto request = [&](int done) {
        int rows = min(run.rows - done, CHUNK), at = (row + done + min(column, rows - 1)) * VALUE_HEADS + head;
        a = alphas[at], b = betas[at];
        if (!TAPS) UNROLLED(pass, PASSES) {
            int i = min(4 * (pass * THREADS + THREAD), rows * LINE - 4);
            requested[pass] = *(const float4*)(source + (u64)(row + done + i / LINE) * SOURCE_WIDTH + channel(i % LINE));
        }
    };
    request(0);
#if TAPS
    gain *= activate(gates[((u64)row * VALUE_HEADS + head) * VALUE_SIZE + column]);
    // The lines are as short_conv.cu keeps them. The new input takes a line that no head still reads.
    for (int index = THREAD; index < LINE; index += THREADS) {
        int own = channel(index);
        auto line = [&](int slot, int tap) -> float& {
            return state[parts.inputs_at + (slot * TAPS + (run.position + 1 + tap) % TAPS) * SOURCE_WIDTH + own];
        };
        float x[TAPS], y = 0;
        UNROLLED(tap, TAPS - 1) x[tap] = run.position > 0 ? line(run.source, tap) : 0.0f;
        x[TAPS - 1] = source[(u64)row * SOURCE_WIDTH + own];
        UNROLLED(tap, TAPS) y += x[tap] * state[parts.taps_at + tap * SOURCE_WIDTH + own];
        ((float*)lines)[index] = activate(y);
        if (index < 2 * KEY_SIZE && (TILED ? head >= KEY_HEADS : head % SHARING)) continue;
        UNROLLED(tap, TAPS) {
            if (tap == TAPS - 1 || run.source != run.target || run.position == 0) line(run.target, tap) = x[tap];
            if (run.snapshot_rows == 1) line(run.snapshot, tap) = x[tap];
        }
    }
#endif

    for (int done = 0; done < run.rows; done += CHUNK) {
        int rows = min(run.rows - done, CHUNK);
        if (done > 0) __syncthreads();
        if (!TAPS) UNROLLED(pass, PASSES)
            if (int i = pass * THREADS + THREAD; i < rows * LINE / 4) ((float4*)lines)[i] = requested[pass];
        __syncthreads();

        // The threads of each column find one row's scalars. Those that have none repeat the last.
        const float4* own = lines[min(column, rows - 1)] + lane;
        float queries = 0, keys = 0, both = 0;
        UNROLLED(i, OWN) {
            float4 q = own[i * LANES], k = own[KEY_SIZE / 4 + i * LANES];
            queries = dot(q, q, queries), keys = dot(k, k, keys), both = dot(q, k, both);
        }
        queries = across_lanes<LANES>(queries, Sum()), keys = across_lanes<LANES>(keys, Sum());
        both = across_lanes<LANES>(both, Sum());
        if (lane == 0 && column < rows)
            scalars[column] = {nan_unless_finite(expf(rate * softplus(a + bias)), a), sigmoid(b),
                               inverse_rms(queries, 1e-6f) * rsqrtf(KEY_SIZE), inverse_rms(keys, 1e-6f), both};
        __syncthreads();
        if (done + CHUNK < run.rows) request(done + CHUNK);

        for (int index = 0; index < rows; ++index) {
            // The output follows from the old state, so both sums are taken together.
            Scalars s = scalars[index];
            float4 key[OWN];
            float with_query[2] = {}, with_key[2] = {};
            UNROLLED(i, OWN) {
                key[i] = lines[index][KEY_SIZE / 4 + i * LANES + lane];
                with_query[i % 2] = dot(matrix[i], lines[index][i * LANES + lane], with_query[i % 2]);
                with_key[i % 2] = dot(matrix[i], key[i], with_key[i % 2]);
            }
            float recalled = s.decay * across_lanes<LANES>(with_key[0] + with_key[1], Sum());
            float y = s.decay * across_lanes<LANES>(with_query[0] + with_query[1], Sum());
            float value = ((const float*)lines[index])[2 * KEY_SIZE + column];
            float update = s.beta * (value - s.key_factor * recalled) * s.key_factor;
            UNROLLED(i, OWN)
                matrix[i] = {s.decay * matrix[i].x + update * key[i].x, s.decay * matrix[i].y + update * key[i].y,
                             s.decay * matrix[i].z + update * key[i].z, s.decay * matrix[i].w + update * key[i].w};
            y = s.query_factor * (y + s.query_dot_key * update);
            if (TAPS) y *= gain * inverse_rms(across_threads(y * y, Sum()) / (LANES * VALUE_SIZE), eps);
            if (lane == 0) out[((u64)(row + done + index) * VALUE_HEADS + head) * VALUE_SIZE + first_column + column] = y;
            if (done + index + 1 == run.snapshot_rows) UNROLLED(i, OWN) stored(run.snapshot, i) = matrix[i];
        }
    }
    UNROLLED(i, OWN) stored(run.target, i) = matrix[i];
}
