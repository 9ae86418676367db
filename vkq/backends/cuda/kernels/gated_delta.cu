// The gated delta rule, for one run of rows. A block keeps COLUMNS columns of one head's state in
// registers, LANES threads to a column, and takes CHUNK rows' inputs through shared memory.
// With TAPS, a run is one row and a block has the whole head. It then also does the convolution
// before the rule, and the gated norm after it.
#include "delta.cuh"

constexpr int LANES = 4, OWN = KEY_SIZE / 4 / LANES;
constexpr int LINE = 2 * KEY_SIZE + COLUMNS;  // a row's query, its key, and these columns of its value
constexpr int PASSES = CEIL_DIV(CHUNK * LINE / 4, THREADS);

struct Scalars {
    float decay, beta, query_factor, key_factor, query_dot_key;
};

KERNEL(THREADS, TAPS ? 2 : 1) gated_delta(const float* source, const float* betas, const float* alphas, const float* gates,
                                          const Step* step, const Plan* plans, float* state, Parts parts, float* out, float eps) {
    __shared__ float4 lines[CHUNK][LINE / 4];
    __shared__ Scalars scalars[CHUNK];
    int head = blockIdx.x / (VALUE_SIZE / COLUMNS), first_column = blockIdx.x % (VALUE_SIZE / COLUMNS) * COLUMNS;
    int key_head = key_head_of(head), column = THREAD / LANES, lane = THREAD % LANES;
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
#if TAPS
    // The lines are as short_conv.cu keeps them. The new input takes a line that no head still reads.
    constexpr int OWN_CHANNELS = CEIL_DIV(LINE, THREADS);
    auto line = [&](int slot, int tap, int own) -> float& {
        return state[parts.inputs_at + (slot * TAPS + (run.position + 1 + tap) % TAPS) * SOURCE_WIDTH + own];
    };
    float earlier[OWN_CHANNELS][TAPS], taps[OWN_CHANNELS][TAPS];
    UNROLLED(pass, OWN_CHANNELS) UNROLLED(tap, TAPS) {
        int own = channel(min(pass * THREADS + THREAD, LINE - 1));
        earlier[pass][tap] = run.position > 0 && tap < TAPS - 1 ? line(run.source, tap, own) : 0.0f;
        taps[pass][tap] = state[parts.taps_at + tap * SOURCE_WIDTH + own];
    }
#endif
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
    float gate = gates[((u64)row * VALUE_HEADS + head) * VALUE_SIZE + column];
    UNROLLED(pass, OWN_CHANNELS) {
        int index = pass * THREADS + THREAD, own = channel(index);
        if (index >= LINE) continue;
        float *x = earlier[pass], y = 0;
        x[TAPS - 1] = source[(u64)row * SOURCE_WIDTH + own];
        UNROLLED(tap, TAPS) y += x[tap] * taps[pass][tap];
        ((float*)lines)[index] = activate(y);
        if (index < 2 * KEY_SIZE && (TILED ? head >= KEY_HEADS : head % SHARING)) continue;
        UNROLLED(tap, TAPS) {
            if (tap == TAPS - 1 || run.source != run.target || run.position == 0) line(run.target, tap, own) = x[tap];
            if (run.snapshot_rows == 1) line(run.snapshot, tap, own) = x[tap];
        }
    }
    gain *= activate(gate);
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
            scalars[column] = {decay_of(a, rate, bias), sigmoid(b),
                               inverse_rms(queries, 1e-6f) * rsqrtf(KEY_SIZE), inverse_rms(keys, 1e-6f), both};
        __syncthreads();
        if (done + CHUNK < run.rows) request(done + CHUNK);

        for (int index = 0; index < rows; ++index) {
            // The output follows from the old state, so both sums are taken together.
            Scalars s = scalars[index];
            auto key = [&](int i) { return lines[index][KEY_SIZE / 4 + i * LANES + lane]; };
            float with_query[2] = {}, with_key[2] = {};
            UNROLLED(i, OWN) {
                with_query[i % 2] = dot(matrix[i], lines[index][i * LANES + lane], with_query[i % 2]);
                with_key[i % 2] = dot(matrix[i], key(i), with_key[i % 2]);
            }
            float recalled = s.decay * across_lanes<LANES>(with_key[0] + with_key[1], Sum());
            float y = s.decay * across_lanes<LANES>(with_query[0] + with_query[1], Sum());
            float value = ((const float*)lines[index])[2 * KEY_SIZE + column];
            float update = s.beta * (value - s.key_factor * recalled) * s.key_factor;
            if (TAPS) __syncwarp();  // so that the keys are read again, which leaves registers for a second block
            UNROLLED(i, OWN) {
                float4 k = key(i);
                matrix[i] = {s.decay * matrix[i].x + update * k.x, s.decay * matrix[i].y + update * k.y,
                             s.decay * matrix[i].z + update * k.z, s.decay * matrix[i].w + update * k.w};
            }
            y = s.query_factor * (y + s.query_dot_key * update);
            if (TAPS) y *= gain * inverse_rms(across_threads(y * y, Sum()) / (LANES * VALUE_SIZE), eps);
            if (lane == 0) out[((u64)(row + done + index) * VALUE_HEADS + head) * VALUE_SIZE + first_column + column] = y;
            if (done + index + 1 == run.snapshot_rows) UNROLLED(i, OWN) stored(run.snapshot, i) = matrix[i];
        }
    }
    UNROLLED(i, OWN) stored(run.target, i) = matrix[i];
}
