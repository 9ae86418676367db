// Picks each row's next token, and moves the row on, so that the same step can run again unaided.
// The filters become one threshold, and the draw is the largest of the kept logits plus Gumbel
// noise. Masses are summed as integers, so the order of atomics doesn't matter.
#include "sampling.cuh"

constexpr int RING = 4;  // tokens that each row keeps for the host
constexpr float WHOLE_MASS = 1073741824.0f;

struct List {
    u64* ranks;
    int length;
};

// Lists the ranks that `rank_of` gives for 0 to count - 1, from `floor_key` up.
template <typename RankOf>
INLINE List list_from(u64* ranks, int count, u32 floor_key, RankOf rank_of) {
    constexpr int BATCH = 8;  // loads in flight together
    __shared__ u32 length;
    __syncthreads();
    if (THREAD == 0) length = 0;
    __syncthreads();
    for (int first = THREAD; first < count; first += BATCH * THREADS) {
        u64 own[BATCH];
        UNROLLED(i, BATCH) own[i] = first + i * THREADS < count ? rank_of(first + i * THREADS) : 0;
        UNROLLED(i, BATCH)
            if (own[i] && key_in(own[i]) >= floor_key) ranks[atomicAdd(&length, 1u)] = own[i];
    }
    __syncthreads();
    return {ranks, (int)length};
}

// The largest key such that the entries at or above it weigh `target`, found a byte at a time. With
// under four bytes, or if they never weigh so much, it is a floor for that key.
template <typename Weigh>
INLINE u32 leading_bytes(List list, u32 target, Weigh weigh, int bytes) {
    __shared__ u32 bins[4][256];
    __syncthreads();
    for (int i = THREAD; i < 4 * 256; i += THREADS) bins[i / 256][i % 256] = 0;
    __syncthreads();
    u32 found = 0, own = THREAD < list.length ? key_in(list.ranks[THREAD]) : 0;  // usually all it has
#pragma unroll 1
    for (int pass = 0; pass < bytes; ++pass) {
        int shift = 24 - 8 * pass;
        for (int i = THREAD; i < list.length; i += THREADS) {
            u32 key = i == THREAD ? own : key_in(list.ranks[i]);
            if ((key ^ found) >> shift < 256) atomicAdd(&bins[pass][key >> shift & 255], weigh(key));
        }
        __syncthreads();
        // Every warp works out the same answer. A lane has eight bins, and the first has the highest.
        u32 counts[8], mine = 0, short_bins = 0, passed = 0;
        UNROLLED(i, 8) mine += counts[i] = bins[pass][255 - 8 * LANE - i];
        u32 above = mine;
        UNROLLED(level, 5) {
            u32 earlier = __shfl_sync(ALL_LANES, above, max(LANE - (1 << level), 0));
            if (LANE >= 1 << level) above += earlier;
        }
        above -= mine;
        UNROLLED(i, 8) {
            above += counts[i];
            if (above < target && 8 * LANE + i < 255) ++short_bins, passed += counts[i];
        }
        target -= __reduce_add_sync(ALL_LANES, passed);
        found |= (255 - __reduce_add_sync(ALL_LANES, short_bins)) << shift;
    }
    return found;
}

// That key. In a short list, each thread adds up the entries at or above its own.
template <typename Weigh>
INLINE u32 threshold(List list, u32 target, Weigh weigh) {
    constexpr int SHORT = 128;
    __shared__ uint2 entries[SHORT];
    if (list.length > SHORT) return leading_bytes(list, target, weigh, 4);
    bool has_one = THREAD < list.length;
    u32 own = has_one ? key_in(list.ranks[THREAD]) : 0, above = 0;
    if (has_one) entries[THREAD] = {own, weigh(own)};
    __syncthreads();
    if (has_one)
        for (int i = 0; i < list.length; ++i) above += entries[i].x >= own ? entries[i].y : 0;
    return across_threads<u64>(above >= target ? own : 0, Max());
}

INLINE u32 hash(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

INLINE u32 draw(Settings own, int position, float largest, const float* logits, int vocabulary,
                const Summary* summaries, u64* room) {
    int chunks = CEIL_DIV(vocabulary, CHUNK);
    float total = 0;
    for (int c = THREAD; c < chunks; c += THREADS)
        total += summaries[c].mass * expf(float_of(key_in(summaries[c].best)) - largest);
    total = across_threads(total, Sum());
    auto mass_of = [&](u32 key) { return (u32)(expf(float_of(key) - largest) / total * WHOLE_MASS + 0.5f); };
    auto one = [](u32) { return 1u; };
    auto chunks_from = [&](u32 key) {
        return list_from(room + vocabulary, chunks, key, [&](int c) { return summaries[c].best; });
    };

    // A cheap floor first, so that few logits are looked at again.
    bool use_top_k = own.top_k != 0 && own.top_k < vocabulary;
    u32 min_p_key = key_of(largest + own.log_min_p), kept = min_p_key;
    if (use_top_k)  // the k best chunks hold k logits at least that large
        kept = leading_bytes(chunks_from(0), own.top_k, one, 2);
    else if (own.top_p < 1)  // all logits below this weigh less than 1 - top_p together
        kept = max(kept, key_of(largest + fminf(logf((1 - own.top_p) * total / vocabulary), 0.0f)));
    kept = max(kept, MASKED_KEY + 1);
    List promising = chunks_from(kept);
    List list = list_from(room, promising.length * CHUNK, kept, [&](int i) {
        int token = token_in(promising.ranks[i / CHUNK]) / CHUNK * CHUNK + i % CHUNK;
        return token < vocabulary ? ranked(key_of(logits[token]), token) : 0;
    });

    float mass = WHOLE_MASS;
    if (use_top_k) {
        kept = threshold(list, own.top_k, one);
        u32 sum = 0;
        for (int i = THREAD; i < list.length; i += THREADS)
            if (key_in(list.ranks[i]) >= kept) sum += mass_of(key_in(list.ranks[i]));
        mass = across_threads(sum, Sum());
    }
    if (own.top_p < 1) kept = max(kept, threshold(list, (u32)(own.top_p * mass) + 1, mass_of));
    kept = max(kept, min_p_key);

    u32 stream = hash(hash(own.seed) + position);
    u64 best = 0;
    for (int i = THREAD; i < list.length; i += THREADS) {
        u32 key = key_in(list.ranks[i]), token = token_in(list.ranks[i]);
        float uniform = ((hash(stream + token) >> 9) + 0.5f) / 8388608.0f;
        float score = (float_of(key) - largest) / own.temperature - logf(-logf(uniform));
        if (key >= kept) best = Max()(best, ranked(key_of(score), token));
    }
    return token_in(across_threads(best, Max()));
}

KERNEL(THREADS) sample(Sampler sampler, Step* step, const float* logits, const Summary* summaries, u64* lists,
            int* tokens) {
    wait_for_inputs();
    int row = blockIdx.x, vocabulary = sampler.vocabulary, chunks = CEIL_DIV(vocabulary, CHUNK);
    if (row >= step->count) return;
    Settings own = sampler.settings[row];
    Row state = step->rows[row];
    int next_slot = slot_of(sampler, state.sequence, state.position + 1);
    summaries += row * chunks;

    u64 best = 0;
    for (int c = THREAD; c < chunks; c += THREADS) best = Max()(best, summaries[c].best);
    best = across_threads(best, Max());
    bool finite = key_in(best) < INFINITE_KEY;
    int token = token_in(best);
    if (finite && own.temperature > 0)
        token = draw(own, state.position, float_of(key_in(best)), logits + (u64)row * vocabulary, vocabulary,
                     summaries, lists + (u64)row * (vocabulary + chunks));
    if (THREAD == 0) {
        tokens[row * RING + state.position % RING] = finite ? token : -1;
        step->rows[row] = {token, state.sequence, state.position + 1, next_slot};
    }
}
