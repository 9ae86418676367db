// The part of the chunked delta rule that needs no state, for one chunk and one key head. A thread takes
// the products of one pair of rows. Then 16 threads for each value head solve its triangular system.
#include "delta.cuh"

constexpr int QUADS = KEY_SIZE / 4, PASSES = CEIL_DIV(2 * CHUNK_ROWS * QUADS, THREADS);

KERNEL(THREADS) delta_chunks(const float* source, const float* betas, const float* alphas, const Step* step,
                             const Plan* plans, const float* rates, Chunk* chunks) {
    __shared__ float4 lines[2 * CHUNK_ROWS][QUADS + 1];
    __shared__ float factors[2 * CHUNK_ROWS];
    __shared__ float products[2][CHUNK_ROWS][CHUNK_ROWS] __align__(16);
    __shared__ float2 scalars[SHARING][CHUNK_ROWS];
    int key_head = blockIdx.x, index = blockIdx.y, row = 0, t = THREAD / CHUNK_ROWS, j = THREAD % CHUNK_ROWS;
    let_next_start();
    wait_for_inputs();
    Run run;
    for (;; index -= chunks_of(run), row += run.rows) {
        if (row >= step->count) return;
        run = run_from(step, plans, row);
        if (index < chunks_of(run)) break;
    }
    int first = row + span_of(run, index).x, rows = span_of(run, index).y;
    int head = TILED ? key_head + t * KEY_HEADS : key_head * SHARING + t;
    Chunk& chunk = chunks[blockIdx.y];

    UNROLLED(pass, PASSES)
        if (int i = pass * THREADS + THREAD, line = i / QUADS; line < 2 * CHUNK_ROWS) {
            const float* own = source + (u64)(first + line % CHUNK_ROWS) * SOURCE_WIDTH + (line / CHUNK_ROWS * KEY_HEADS + key_head) * KEY_SIZE;
            lines[line][i % QUADS] = line % CHUNK_ROWS < rows ? ((const float4*)own)[i % QUADS] : float4{};
        }
    if (t < SHARING) {
        int at = (first + min(j, rows - 1)) * VALUE_HEADS + head;
        float2 own = {decay_of(alphas[at], rates[2 * head], rates[2 * head + 1]), sigmoid(betas[at])};
        scalars[t][j] = j < rows ? own : float2{1, 0};
    }
    __syncthreads();
    float squares = 0, with_query = 0, with_key = 0;
    UNROLLED(i, QUADS) {
        float4 query = lines[t][i], key = lines[CHUNK_ROWS + j][i];
        squares = dot(query, query, squares), with_query = dot(query, key, with_query);
        with_key = dot(lines[CHUNK_ROWS + t][i], key, with_key);
    }
    if (t == j) factors[t] = inverse_rms(squares, 1e-6f), factors[CHUNK_ROWS + t] = inverse_rms(with_key, 1e-6f);
    __syncthreads();
    products[0][t][j] = with_query * factors[t] * factors[CHUNK_ROWS + j];
    products[1][t][j] = with_key * factors[CHUNK_ROWS + t] * factors[CHUNK_ROWS + j];
    UNROLLED(pass, PASSES)
        if (int i = pass * THREADS + THREAD, line = i / QUADS; line < 2 * CHUNK_ROWS) {
            float4 x = lines[line][i % QUADS];
            float factor = factors[line];
            ((uint2*)chunk.heads[key_head])[i] = {to_halves(x.x * factor, x.y * factor), to_halves(x.z * factor, x.w * factor)};
        }
    __syncthreads();
    if (t >= SHARING) return;

    // The rule itself, as if only row j had a residual. Earlier updates decay in place.
    float updates[CHUNK_ROWS], outputs[CHUNK_ROWS], decay = 1;
    UNROLLED(now, CHUNK_ROWS) {
        float2 own = scalars[t][now];
        float residual = now == j, output = 0;
        UNROLLED(s, now) {
            updates[s] *= own.x;
            residual -= products[1][now][s] * updates[s], output += products[0][now][s] * updates[s];
        }
        updates[now] = own.y * residual;
        outputs[now] = output + products[0][now][now] * updates[now];
        if (now <= j) decay *= own.x;
    }
    Mixers& mixers = chunk.mixers[head];
    mixers.decays[j] = decay;
    auto narrow = [](const float* x) {
        return uint4{to_halves(x[0], x[1]), to_halves(x[2], x[3]), to_halves(x[4], x[5]), to_halves(x[6], x[7])};
    };
    UNROLLED(i, 2) ((uint4*)mixers.to_update[j])[i] = narrow(updates + 8 * i), ((uint4*)mixers.to_output[j])[i] = narrow(outputs + 8 * i);
}
