// A product of a few TOKENS, on the packed dot product, or on floats. A thread has one row. A block
// of threads has TILES warps across the rows, times SLICES along the columns.
#include "epilogue.cuh"
#include "input.cuh"
#include "weights.cuh"

// Where activations are read: where `prepare` left them, in a copy of that in shared memory, or
// there after this kernel has prepared them itself.
constexpr int IN_PLACE = 0, COPIED = 1, FUSED = 2;

constexpr int PAIRS = 16 * TILES;
constexpr int SLICE_BLOCKS = CEIL_DIV(BLOCKS, SLICES);
constexpr int TOKEN_BYTES = PADDED * VALUE_BYTES;
// Codes are not shifted down if there are registers to keep a sum for each of their places.
constexpr int PLACES = FORM == I8 && TOKENS <= 2 && !SQ ? 8 / CODE_BITS : 1;

template <bool FLOATS>
struct Numbers {
    using Value = signed char;
    using Total = int;
};
template <>
struct Numbers<true> {
    using Value = float;
    using Total = float;
};
using Value = Numbers<FORM == F32>::Value;
using Total = Numbers<FORM == F32>::Total;

// Adds the products of 16 columns, which are quads j to j + 3 of their word.
INLINE void add_products(int* sums, const Codes& codes, int j, const signed char* x) {
    uint4 v = *(const uint4*)x;
    u32 quads[4] = {v.x, v.y, v.z, v.w};
    UNROLLED(i, 4) {
        int& sum = sums[PLACES > 1 ? (j + i) / CODE_BITS : 0];
        sum = dot_u8_s8(PLACES > 1 ? codes.quad_in_place(j + i) : codes.quad(j + i), quads[i], sum);
    }
}

INLINE void add_products(float* sums, const Codes& codes, int j, const float* x) {
    UNROLLED(i, 4) {
        float quad[4];
        unpack(quad, ((const float4*)x)[i]);
        UNROLLED(c, 4)
            *sums +=
                quad[c] * (__uint_as_float(__byte_perm(codes.quad(j + i), MAGIC_BITS, 0x7650 + c)) - MAGIC);
    }
}

INLINE void multiply(float (&out)[TOKENS], const Matrix& matrix, const Strip& strip, int block,
                     const Prepared& x) {
    auto values = [&](int token) { return (const Value*)x.values + token * PADDED + block * WIDTH; };
    Total sums[TOKENS][PLACES] = {};
    for_each_high(strip, [&](int column, int high) {
        UNROLLED(t, TOKENS) sums[t][0] += high * values(t)[column];
    });
    UNROLLED(word, WORDS) {
        Codes codes(matrix, strip, word);
        UNROLLED(half, 2) {
            int column = 32 * word + 16 * half, group = column / GROUP;
            UNROLLED(t, TOKENS) add_products(sums[t], codes, 4 * half, values(t) + column);
            if ((column + 16) % GROUP) continue;
            float2 affine = scale_and_offset(matrix, strip, group);
            UNROLLED(t, TOKENS) {
                Total sum = sums[t][0];
                UNROLLED(place, PLACES - 1) sum += (int)sums[t][place + 1] >> (place + 1) * CODE_BITS;
                UNROLLED(place, PLACES) sums[t][place] = 0;
                float2 act_scale = x.act_scales[(block * GROUPS + group) * x.stride + t];
                if (EXACT)
                    out[t] = add_sums(out[t], __int_as_float(step_of(strip.mode) * sum -
                                                             zero_of(strip.mode) * (int)act_scale.y));
                else if (ZERO_CODE >= 0 && !OFFSETS)
                    out[t] += affine.x * act_scale.x * (sum - ZERO_CODE * act_scale.y);
                else
                    out[t] += act_scale.x * (affine.x * sum + affine.y * act_scale.y);
            }
        }
    }
}

INLINE Prepared activations(const Input& input, const Prepared& prepared, const Step* step, int first_token, int live) {
    Prepared own = {prepared.values + (u64)first_token * TOKEN_BYTES, prepared.act_scales + first_token,
                    prepared.stride};
    if (READING == IN_PLACE) return own;
    Prepared staged = {dynamic_shared(), (float2*)(dynamic_shared() + TOKENS * TOKEN_BYTES), TOKENS};
    if (READING == FUSED) {
        for (int t = 0; t < (TOKENS == 1 ? 1 : live); ++t)
            prepare_token(input, input_row(step, first_token + t), 0, staged, t);
    } else {
        for (int i = 16 * THREAD; i < TOKENS * TOKEN_BYTES; i += 16 * THREADS)
            copy_async(staged.values + i, own.values + i);
        commit_copies();
        for (int i = THREAD; i < BLOCKS * GROUPS * TOKENS; i += THREADS)
            staged.act_scales[i] = own.act_scales[i / TOKENS * own.stride + i % TOKENS];
        wait_for_copies<0>();
    }
    __syncthreads();
    return staged;
}

KERNEL(THREADS, 1) decode(Matrix matrix, Input input, Prepared prepared, Epilogue epi) {
    __shared__ float parts[SLICES][TOKENS][2 * PAIRS];
    int own = THREAD % (2 * PAIRS), slice = THREAD / (2 * PAIRS), first_token = blockIdx.y * TOKENS;
    int row = expert_row(epi, first_token) + min(pair_row(blockIdx.x * PAIRS + own % PAIRS, own / PAIRS), matrix.rows - 1);
    int first = slice * SLICE_BLOCKS,
        count = BLOCKS % SLICES ? min(SLICE_BLOCKS, BLOCKS - first) : SLICE_BLOCKS;
    int live = min(live_tokens(epi) - first_token, TOKENS);  // later it would queue behind the weights

    // Weights never change, so they are on their way while the kernel before still runs.
    Strip strips[DEPTH];
    UNROLLED(i, DEPTH)
        if (i < count) strips[i] = load_strip(matrix, row, first + i);
    if (READING != IN_PLACE) matrix = with_shared_grid(matrix);
    if (READING == FUSED) prefetch_table(input);
    wait_for_inputs();
    let_next_start();
    if (live <= 0) return;

    int token = THREAD / PAIRS, pair = blockIdx.x * PAIRS + THREAD % PAIRS;
    EpilogueInputs operands;
    if (token < live) operands = load_epilogue_inputs(epi, first_token + token, pair);
    Prepared x = activations(input, prepared, epi.step, first_token, live);

    float sums[TOKENS] = {};
#pragma unroll 1
    for (int done = 0; done < count; done += DEPTH) {
        UNROLLED(i, DEPTH)
            if ((BLOCKS % SLICES == 0 && SLICE_BLOCKS % DEPTH == 0) || done + i < count) {
                multiply(sums, matrix, strips[i], first + done + i, x);
                if (done + i + DEPTH < count) strips[i] = load_strip(matrix, row, first + done + i + DEPTH);
            }
    }
    UNROLLED(t, TOKENS) parts[slice][t][own] = sums[t];
    __syncthreads();
    if (token >= live) return;
    float y[2] = {};
    UNROLLED(s, SLICES)
        UNROLLED(side, 2) y[side] = add_sums(y[side], parts[s][token][side * PAIRS + THREAD % PAIRS]);
    apply_epilogue(epi, first_token + token, pair, {y[0], y[1]}, operands);
}
