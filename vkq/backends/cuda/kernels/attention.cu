// Online-softmax attention over the paged cache, on tensor cores. A block of threads has one KV
// head, and as its lines the query heads that share it, for each of TILE rows of the step. Prefill
// has many rows and ROW_WARPS across the lines. Decode has one, and KEY_WARPS across each page.
// With SPLIT, the grid's third axis deals out the pages, and `combine` merges the parts.
// For a wide head, several blocks each find all the scores, and the sums of VALUES columns.
#include "common.cuh"

constexpr int SHARING = QUERY_HEADS / KV_HEADS;
constexpr int STORED = CEIL_DIV(HEAD_SIZE, 16) * 16;
#ifndef VALUES
#define VALUES STORED
#endif
#ifndef SINKS
#define SINKS 0
#endif
constexpr int COLUMN_PARTS = CEIL_DIV(STORED, VALUES);
#define KV_HEAD (blockIdx.x / COLUMN_PARTS)
#define FIRST_COLUMN (int)(blockIdx.x % COLUMN_PARTS * VALUES)
constexpr int IN_A_PIECE = BYTES ? 16 : 8;  // elements in 16 bytes
constexpr int PIECES = STORED / IN_A_PIECE, VALUE_PIECES = VALUES / IN_A_PIECE;  // in a line
constexpr int PAGE_PIECES = PAGE * (PIECES + VALUE_PIECES);
// In bytes, padded so that eight lines fall in different banks.
constexpr int LINE = 16 * (PIECES + 1), VALUE_LINE = 16 * (VALUE_PIECES + 1);
constexpr int SCALES_AT = PAGE * (LINE + VALUE_LINE), PAGE_BYTES = SCALES_AT + BYTES * 8 * PAGE;
constexpr int KEYS = PAGE / KEY_WARPS;
constexpr int PART = VALUES + 8;  // floats: a line's sums, its largest score and its mass
constexpr float LOWEST = -1e30f;

struct Cache {
    u8* data;
    float* scales;      // of each line, if they are bytes
    const u16* staged;  // with EARLY and BYTES, each row's own keys and values, which this kernel stores
    const int* pages;
    FIELD int pages_per_sequence;
};

struct Softmax {
    float sums[VALUES / 8][4] = {};
    float largest[2] = {LOWEST, LOWEST}, mass[2] = {};
};

// Keys and then values, but for one position. Those out of sight become zeros, as what is stored
// there may be NaN.
INLINE void load_page(u8* to, const Cache& cache, int page, int oldest, int newest, int left_out) {
    UNROLLED(turn, CEIL_DIV(PAGE_PIECES, THREADS)) {
        u32 i = turn * THREADS + THREAD, line = i / PIECES, piece = i % PIECES;
        bool is_part = COLUMN_PARTS > 1 && line >= PAGE;
        if (is_part) line = PAGE + (i - PAGE * PIECES) / VALUE_PIECES, piece = (i - PAGE * PIECES) % VALUE_PIECES;
        if (PAGE_PIECES % THREADS && line >= 2 * PAGE) break;
        int position = line % PAGE;
        bool seen = oldest <= position && position <= newest;
        u64 from = cache_line(page * PAGE, line / PAGE * KV_HEADS + KV_HEAD, KV_HEADS) + position;
        u8* at = to + line * LINE + 16 * piece;
        if (is_part) {
            at = to + PAGE * LINE + position * VALUE_LINE + 16 * piece;
            piece = min(FIRST_COLUMN / IN_A_PIECE + (int)piece, PIECES - 1);
        }
        if (!EARLY || BYTES || position != left_out) copy_async(at, cache.data + (from * PIECES + piece) * 16, seen);
    }
    if (BYTES && THREAD < PAGE / 2)
        copy_async(to + SCALES_AT + 16 * THREAD,
                   cache.scales + cache_line(page * PAGE, THREAD / (PAGE / 4) * KV_HEADS + KV_HEAD, KV_HEADS) + THREAD % (PAGE / 4) * 4);
}

INLINE void load_position(u8* to, const Cache& cache, int slot) {
    int plane = THREAD / PIECES, piece = THREAD % PIECES;
    u64 from = cache_line(slot, plane * KV_HEADS + KV_HEAD, KV_HEADS);
    if (plane < 2)
        copy_async(to + (plane * PAGE + slot % PAGE) * LINE + 16 * piece,
                   cache.data + (from * PIECES + piece) * 16);
}

// Rounds the row's own key and value into the cache, and into their page if that has been asked for.
INLINE void store_position(u8* page, const Cache& cache, int row, int slot) {
    constexpr int OWN = CEIL_DIV(STORED, 32);
    int head = WARP % 2 * KV_HEADS + KV_HEAD, position = slot % PAGE;
    float x[OWN], largest = 1e-20f;
    UNROLLED(i, OWN) {
        int element = 32 * i + LANE;
        x[i] = element < HEAD_SIZE ? from_half(cache.staged[(row * 2 * KV_HEADS + head) * STORED + element]) : 0.0f;
        largest = max_or_nan(largest, fabsf(x[i]));
    }
    float scale = across_lanes<32>(largest, Max()) / 127;
    u64 line = cache_line(slot, head, KV_HEADS);
    wait_for_copies<0>();
    __syncthreads();
    if (WARP >= 2) return;
    UNROLLED(i, OWN)
        if (int element = 32 * i + LANE; element < HEAD_SIZE) {
            u8 code = cache.data[line * STORED + element] = __float_as_uint(x[i] / scale + MAGIC);
            if (page) page[(WARP * PAGE + position) * LINE + element] = code;
        }
    if (LANE == 0) cache.scales[line] = scale;
    if (LANE == 0 && page) ((float*)(page + SCALES_AT))[WARP * PAGE + position] = scale;
}

// The even or the odd two of four signed bytes, as halves that are 128 times smaller.
INLINE u32 widen(u32 bytes, int odd) {
    return fma_halves((bytes >> 8 * odd & 0x00ff00ff) ^ 0x64806480, 0x20002000, 0xc880c880);  // (1152 + x) / 128 - 9
}

// Of 16 lines of bytes, the address for two pieces from `piece` on. A lone last piece comes twice.
INLINE const u8* two_pieces(const u8* lines, int line_bytes, int piece, int pieces) {
    return lines + LANE % 16 * line_bytes + 16 * (piece + (piece + 1 < pieces ? LANE / 16 : 0));
}

using Query = u32[STORED / 16][4];

INLINE void add_scores(float (&scores)[KEYS / 8][4], const Query& query, const u8* keys) {
    UNROLLED(k, STORED / 16)
        UNROLLED(n, KEYS / 16) {
            u32 b[4];
            if (!BYTES) {
                load_matrices(b, keys + (16 * n + LANE / 16 * 8 + LANE % 8) * LINE + 32 * k + LANE / 8 % 2 * 16);
                UNROLLED(i, 2) mma_f16(scores[2 * n + i], query[k], b[2 * i], b[2 * i + 1]);
            } else if (k % 2 == 0) {
                load_matrices(b, two_pieces(keys + 16 * n * LINE, LINE, k, PIECES));
                UNROLLED(i, 4)
                    if (k + i / 2 < PIECES) mma_f16(scores[2 * n + i % 2], query[(k + i / 2) % PIECES], widen(b[i], 0), widen(b[i], 1));
            }
        }
}

// With BYTES, the two matrices of sums for each 16 columns have the even ones and the odd ones.
INLINE void add_values(Softmax& state, const u32 (&weights)[KEYS / 16][4], const u8* values) {
    UNROLLED(k, KEYS / 16)
        UNROLLED(n, VALUES / 16) {
            u32 b[4];
            if (!BYTES) {
                load_matrices_transposed(b, values + (16 * k + LANE % 16) * VALUE_LINE + 32 * n + LANE / 16 * 16);
                UNROLLED(i, 2) mma_f16(state.sums[2 * n + i], weights[k], b[2 * i], b[2 * i + 1]);
            } else if (n % 2 == 0) {
                load_matrices_transposed(b, two_pieces(values + 16 * k * VALUE_LINE, VALUE_LINE, n, VALUE_PIECES));
                UNROLLED(i, 4)
                    if (n + i / 2 < VALUE_PIECES)
                        mma_f16(state.sums[(2 * n + i) % (VALUES / 8)], weights[k], widen(b[i / 2 * 2], i % 2), widen(b[i / 2 * 2 + 1], i % 2));
            }
        }
}

// This warp's keys begin with `key` of the page. `ages` are that one's, for the thread's two lines.
INLINE void attend(Softmax& state, const Query& query, const u8* page, int key, const int (&ages)[2], float cap) {
    float scores[KEYS / 8][4] = {};
    add_scores(scores, query, page + key * LINE);
    auto key_of = [](int n, int i) { return 8 * n + LANE % 4 * 2 + i; };
    auto is_hidden = [](int age) { return age < 0 || (WINDOW && age >= WINDOW); };
    const float* scales = (const float*)(page + SCALES_AT) + key;
    u32 weights[KEYS / 16][4];
    UNROLLED(half, 2) {
        float largest = state.largest[half];
        UNROLLED(n, KEYS / 8)
            UNROLLED(i, 2) {
                float& score = scores[n][2 * half + i];
                if (BYTES) score *= 128 * scales[key_of(n, i)];
                if (CAPPED) score = soft_cap(score, cap);
                if (is_hidden(ages[half] - key_of(n, i))) score = 2 * LOWEST;
                largest = fmaxf(largest, score);
            }
        largest = across_lanes<4>(largest, Max());
        float shrink = fast_exp2(state.largest[half] - largest), mass = 0;
        UNROLLED(n, KEYS / 8) {
            float shares[2];
            UNROLLED(i, 2) {
                mass += shares[i] = fast_exp2(scores[n][2 * half + i] - largest);
                if (BYTES && !is_hidden(ages[half] - key_of(n, i))) shares[i] *= 128 * scales[PAGE + key_of(n, i)];
            }
            weights[n / 2][n % 2 * 2 + half] = to_halves(shares[0], shares[1]);
        }
        state.largest[half] = largest;
        state.mass[half] = state.mass[half] * shrink + mass;
        UNROLLED(n, VALUES / 8)
            UNROLLED(i, 2) state.sums[n][2 * half + i] *= shrink;
    }
    add_values(state, weights, page + PAGE * LINE + key * VALUE_LINE);
}

// Which two of each 16 columns a thread has in the first or the second register of an operand or a sum.
INLINE int column_of(int second, int i) { return BYTES ? LANE % 4 * 4 + second + 2 * i : 8 * second + LANE % 4 * 2 + i; }

INLINE u64 head_of(int first_row, int line) {
    return (u64)(first_row + line / SHARING) * QUERY_HEADS + KV_HEAD * SHARING + line % SHARING;
}

// Merges what the warps across a page have found.
INLINE void store_lines(const Softmax& state, float* out, int first_row, int lines, const float* sinks) {
    auto part = [](int line, int key_warp) {
        return (float*)dynamic_shared() + (key_warp * ROW_WARPS * 16 + line) * PART;
    };
    UNROLLED(half, 2) {
        int line = WARP % ROW_WARPS * 16 + 8 * half + LANE / 4;
        float *own = part(line, WARP / ROW_WARPS), mass = across_lanes<4>(state.mass[half], Sum());
        if (line >= lines) continue;
        UNROLLED(n, VALUES / 8) UNROLLED(i, 2) own[n / 2 * 16 + column_of(n % 2, i)] = state.sums[n][2 * half + i];
        if (LANE % 4 == 0) own[VALUES] = state.largest[half], own[VALUES + 1] = mass;
    }
    __syncthreads();
    for (int line = WARP; line < lines; line += THREADS / 32) {
        float largest = LOWEST, mass = 0, shares[KEY_WARPS];
        u64 head = head_of(first_row, line);
        if (SINKS && blockIdx.z == 0) largest = sinks[head % QUERY_HEADS];
        UNROLLED(w, KEY_WARPS) largest = fmaxf(largest, part(line, w)[VALUES]);
        UNROLLED(w, KEY_WARPS) {
            shares[w] = fast_exp2(part(line, w)[VALUES] - largest);
            mass += shares[w] * part(line, w)[VALUES + 1];
        }
        if (SINKS && blockIdx.z == 0) mass += fast_exp2(sinks[head % QUERY_HEADS] - largest);
        float* to = out + (SPLIT ? (head * gridDim.z + blockIdx.z) * (HEAD_SIZE + 2) : head * HEAD_SIZE);
        if (SPLIT && LANE == 0 && FIRST_COLUMN == 0) to[HEAD_SIZE] = largest, to[HEAD_SIZE + 1] = mass;
        UNROLLED(i, CEIL_DIV(VALUES, 32))
            if (int element = 32 * i + LANE; FIRST_COLUMN + element < HEAD_SIZE) {
                float sum = 0;
                UNROLLED(w, KEY_WARPS) sum += shares[w] * part(line, w)[element];
                to[FIRST_COLUMN + element] = SPLIT ? sum : __fdividef(sum, mass);
            }
    }
}

// How many rows from `first` on are consecutive positions of one sequence.
INLINE int run_length(const Step* step, int first, int most) {
    if (TILE == 1) return 1;
    Row start = step->rows[first];
    for (int length = 0;; length += 32) {
        int i = length + LANE;
        bool ends = i >= most || step->rows[first + i].sequence != start.sequence ||
                    step->rows[first + i].position != start.position + i;
        if (u32 ended = __ballot_sync(ALL_LANES, ends)) return length + __ffs(ended) - 1;
    }
}

// `scale`, `cap` and `sinks` include log2(e), since the softmax is in base 2.
KERNEL(THREADS) attention(const float* queries, Cache cache, const Step* step, float* out, float scale, float cap
#if SINKS
                          , const float* sinks) {
#else
) {
    const float* sinks = nullptr;
#endif
    int row = (gridDim.y - 1 - blockIdx.y) * TILE;  // the latest rows have most to do, and go first
    int stop = min(row + TILE, step->count);
    let_next_start();
    if (row >= stop) wait_for_inputs();
    for (int rows; row < stop; row += rows) {
        rows = run_length(step, row, stop - row);
        Row start = step->rows[row];
        int oldest = WINDOW ? max(start.position - WINDOW + 1, 0) : 0, newest = start.position + rows - 1;
        int first_page = oldest / PAGE + blockIdx.z, stride = gridDim.z;
        const int* pages = cache.pages + start.sequence * cache.pages_per_sequence;
        // A page's number is asked for a turn before the page is.
        auto number_of = [&](int turn) { return pages[min(first_page + turn * stride, newest / PAGE)]; };
        auto request = [&](int turn, int number, int left_out = -1) {
            int base = (first_page + turn * stride) * PAGE;
            if (base <= newest)
                load_page(dynamic_shared() + turn % DEPTH * PAGE_BYTES, cache, number, oldest - base, newest - base,
                          left_out - base);
            commit_copies();
        };
        // With EARLY, no other row of the step is of this sequence, so only its newest line is awaited.
        if (!EARLY) wait_for_inputs();
        int number = number_of(0);
#pragma unroll 1
        for (int turn = 0; turn < DEPTH; ++turn) {
            int next = number_of(turn + 1);
            request(turn, number, newest);
            number = next;
        }
        int behind = newest / PAGE - first_page, last_turn = behind / stride;
        bool has_newest = EARLY && behind == last_turn * stride;
        u8* last_page = last_turn < DEPTH ? dynamic_shared() + last_turn * PAGE_BYTES : nullptr;
        if (EARLY) wait_for_inputs();
        if (!BYTES && has_newest && last_page) load_position(last_page, cache, slot_of(start));
        if (!BYTES && EARLY) commit_copies();

        Query query;
        int positions[2];
        UNROLLED(half, 2) {
            int line = min(WARP % ROW_WARPS * 16 + 8 * half + LANE / 4, rows * SHARING - 1);
            const float* own = queries + head_of(row, line) * HEAD_SIZE;
            UNROLLED(k, STORED / 16) {
                float2 two[2];
                UNROLLED(i, 2) {
                    int column = 16 * k + (BYTES ? column_of(0, i) : column_of(i, 0));
                    two[i] = column < HEAD_SIZE ? *(const float2*)(own + column) : float2{};
                }
                query[k][half] = to_halves(two[0].x * scale, (BYTES ? two[1].x : two[0].y) * scale);
                query[k][2 + half] = to_halves((BYTES ? two[0].y : two[1].x) * scale, two[1].y * scale);
            }
            positions[half] = start.position + line / SHARING;
        }

        if (BYTES && has_newest) store_position(last_page, cache, row, slot_of(start));

        Softmax state;
        for (int turn = 0, page = first_page; page * PAGE <= newest; ++turn, page += stride) {
            if (EARLY && !BYTES && turn == 0) wait_for_copies<0>();
            wait_for_copies<DEPTH - 1>();
            __syncthreads();
            int key = WARP / ROW_WARPS * KEYS,
                ages[2] = {positions[0] - page * PAGE - key, positions[1] - page * PAGE - key};
            attend(state, query, dynamic_shared() + turn % DEPTH * PAGE_BYTES, key, ages, cap);
            __syncthreads();
            request(turn + DEPTH, number);
            number = number_of(turn + DEPTH + 1);
        }
        store_lines(state, out, row, rows * SHARING, sinks);
        if (TILE > 1) __syncthreads();
    }
}
