#version 450
// Picks each row's next token, and moves the row on, so the same step can run again unaided.
// Nothing is sorted: the filters become one threshold, and the draw is the largest of the kept
// logits plus Gumbel noise. Masses are summed as integers, so the order of atomics doesn't matter.
#include "common.glsl"
#include "sampling.glsl"

const uint RING = 4;  // tokens that each row keeps for the host
const uint NOT_FINITE = ~0u;
const float WHOLE_MASS = 1073741824.0;

layout(binding = 2) buffer STEP_BLOCK;
layout(binding = 3) readonly buffer Logits { float data[]; } logits;
layout(binding = 3) readonly buffer LogitQuads { vec4 data[]; } logit_quads;
layout(binding = 4) readonly buffer Summaries { Summary data[]; } summaries;
layout(binding = 5) coherent buffer Lists { uvec2 data[]; } lists;  // (key, token), then (key, chunk)
layout(binding = 6) writeonly buffer Tokens { uint data[]; } tokens;

shared uint bins[8 * 16];
shared uint counter;
shared uvec2 short_list[THREADS];  // keys, and what each counts for
shared uvec2 list_heads[2 * THREADS];  // usually all of each list, which saves trips to memory

const uint CANDIDATES = 0, CHUNKS = 1;  // the lists

uint row, chunks;
float largest, total_mass;

uint place_in(uint list, uint i) { return row * (push.vocabulary + chunks) + list * push.vocabulary + i; }

uvec2 entry_of(uint list, uint i) {
    if (i < THREADS) return list_heads[list * THREADS + i];
    return lists.data[place_in(list, i)];
}

void append(uint list, uvec2 entry) {
    uint i = atomicAdd(counter, 1, IN_WORKGROUP);
    if (i < THREADS) list_heads[list * THREADS + i] = entry;
    else lists.data[place_in(list, i)] = entry;
}

uint mass_of(uint key) { return uint(exp(float_of(key) - largest) / total_mass * WHOLE_MASS + 0.5); }

void start_counting() {
    barrier();
    if (THREAD == 0) counter = 0;
    barrier();
}

uint counted() {
    barrier();
    return counter;
}

uint listed() {
    uint length = counted();
    if (length > THREADS) {
        groupMemoryBarrier();
        barrier();
    }
    return length;
}

// As `threshold`, for at most THREADS entries: each thread adds up those at or above its own.
uint short_threshold(uint own, uint length, bool by_mass, uint target) {
    uint above = 0;
    start_counting();
    short_list[THREAD] = uvec2(own, THREAD >= length ? 0 : by_mass ? mass_of(own) : 1);
    barrier();
    if (THREAD < length) for (uint first = 0; first < length; first += 8) UNROLLED(i, 8) {
        uvec2 other = short_list[first + i];
        above += other.x >= own ? other.y : 0;
    }
    if (above >= target) atomicMax(counter, own, IN_WORKGROUP);
    return counted();
}

// The largest key such that the entries at or above it reach `target`, in number or in mass.
// It is found four bits at a time; it is 0 if they never do.
uint threshold(uint list, uint length, bool by_mass, uint target) {
    uint found = 0, own = THREAD < length ? entry_of(list, THREAD).x : 0;
    if (length <= THREADS) return short_threshold(own, length, by_mass, target);
    barrier();
    for (uint i = THREAD; i < 8 * 16; i += THREADS) bins[i] = 0;
    barrier();
    for (uint pass = 0; pass < 8; ++pass) {
        uint shift = 28 - 4 * pass;
        for (uint i = THREAD; i < length; i += THREADS) {
            uint key = own;
            if (i != THREAD) key = lists.data[place_in(list, i)].x;
            if ((key ^ found) >> shift < 16)
                atomicAdd(bins[pass * 16 + (key >> shift & 15)], by_mass ? mass_of(key) : 1, IN_WORKGROUP);
        }
        barrier();
        uint digit = 15, above = 0, passed = 0;
        UNROLLED(i, 15) {
            above += bins[pass * 16 + 15 - i];
            digit -= uint(above < target);
            passed = above < target ? above : passed;
        }
        target -= passed;
        found |= digit << shift;
    }
    return found;
}

uint list_chunks(uint floor_key) {
    start_counting();
    for (uint c = THREAD; c < chunks; c += THREADS) {
        uint key = summaries.data[row * chunks + c].key;
        if (key >= floor_key) append(CHUNKS, uvec2(key, c));
    }
    return listed();
}

uint list_candidates(uint floor_key) {
    uint length = list_chunks(floor_key) * CHUNK;
    start_counting();
    // Nearly all logits fall short, so a thread first marks the few of its 32 that don't.
    for (uint i = THREAD; i < length / 32; i += THREADS) {
        uint first = entry_of(CHUNKS, i / (CHUNK / 32)).y * CHUNK + i % (CHUNK / 32) * 4, marks = 0;
        UNROLLED(j, 8) {
            vec4 four = logit_quads.data[(row * push.stride + min(first + j * (CHUNK / 8), push.vocabulary - 1)) / 4];
            UNROLLED(c, 4) marks |= uint(key_of(four[c]) >= floor_key) << 4 * j + c;
        }
        for (; marks != 0; marks &= marks - 1) {
            uint bit = findLSB(marks), token = first + bit / 4 * (CHUNK / 8) + bit % 4;
            if (token < push.vocabulary) append(CANDIDATES, uvec2(key_of(logits.data[row * push.stride + token]), token));
        }
    }
    return listed();
}

// Every thread adds the same numbers in the same order.
float sum_of_workgroup(float value) {
    UNROLLED(level, 2) {
        uint gap = level == 0 ? 1 : 16, first = level == 0 ? THREAD / 16 * 16 : 0;
        barrier();
        short_list[THREAD].x = floatBitsToUint(value);
        barrier();
        value = 0.0;
        UNROLLED(i, level == 0 ? 16 : THREADS / 16) value += uintBitsToFloat(short_list[first + i * gap].x);
    }
    return value;
}

uint hash(uint x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

// -log(u), kept accurate near 1, where a GPU's log is not and where the winners come from.
float exponential(uint bits) {
    float u = (float(bits >> 9) + 0.5) / 8388608.0, d = 1.0 - u;
    return d < 0.03125 ? d * (1.0 + d * (0.5 + d * (1.0 / 3.0 + d * 0.25))) : -log(u);
}

// `own_key` is the largest in this thread's chunks.
uint draw(Settings own, uint position, uint own_key) {
    total_mass = 0.0;
    for (uint c = THREAD; c < chunks; c += THREADS) {
        Summary chunk = summaries.data[row * chunks + c];
        total_mass += chunk.mass * exp(float_of(chunk.key) - largest);
    }
    total_mass = sum_of_workgroup(total_mass);

    // A cheap floor first, so that few logits are looked at again.
    bool use_top_k = own.top_k != 0 && own.top_k < push.vocabulary;
    uint min_p_key = key_of(largest + own.log_min_p), kept = min_p_key;
    if (use_top_k) {  // the k best threads' chunks, or the k best of all, hold k logits at least that large
        if (2 * own.top_k <= THREADS) kept = short_threshold(own_key, THREADS, false, own.top_k);
        else kept = threshold(CHUNKS, list_chunks(0), false, own.top_k);
    } else if (own.top_p < 1.0) {  // all logits below this weigh less than 1 - top_p together
        kept = max(kept, key_of(largest + min(log((1.0 - own.top_p) * total_mass / push.vocabulary), 0.0)));
    }
    uint length = list_candidates(max(kept, key_of(MASKED) + 1));

    float mass = WHOLE_MASS;
    if (use_top_k) {
        kept = threshold(CANDIDATES, length, false, own.top_k);
        start_counting();
        for (uint i = THREAD; i < length; i += THREADS) {
            uint key = entry_of(CANDIDATES, i).x;
            if (key >= kept) atomicAdd(counter, mass_of(key), IN_WORKGROUP);
        }
        mass = float(counted());
    }
    if (own.top_p < 1.0) kept = max(kept, threshold(CANDIDATES, length, true, uint(own.top_p * mass) + 1));
    kept = max(kept, min_p_key);

    uint stream = hash(hash(own.seed) + position);
    uvec2 best = uvec2(0, ~0u);
    for (uint i = THREAD; i < length; i += THREADS) {
        uvec2 entry = entry_of(CANDIDATES, i);
        float score = (float_of(entry.x) - largest) / own.temperature - log(exponential(hash(stream + entry.y)));
        if (entry.x >= kept) keep_best(best, key_of(score), entry.y);
    }
    return best_of_workgroup(best).y;
}

void main() {
    row = gl_WorkGroupID.x;
    if (row >= step.count) return;
    chunks = CEIL_DIV(push.vocabulary, CHUNK);
    Settings own = settings.data[row];
    Row state = step.row[row];
    uint next_slot = slot_of(state.sequence, state.position + 1);

    uvec2 best = uvec2(0, ~0u);
    for (uint c = THREAD; c < chunks; c += THREADS) {
        Summary chunk = summaries.data[row * chunks + c];
        keep_best(best, chunk.key, chunk.token);
    }
    uint own_key = best.x;
    best = best_of_workgroup(best);
    largest = float_of(best.x);
    bool finite = best.x < INFINITE_KEY;
    uint token = finite && own.temperature > 0.0 ? draw(own, state.position, own_key) : best.y;

    if (THREAD == 0) {
        tokens.data[row * RING + state.position % RING] = finite ? token : NOT_FINITE;
        step.row[row] = Row(token, state.sequence, state.position + 1, next_slot);
    }
}
