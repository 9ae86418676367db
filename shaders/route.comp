#version 450
// Chooses one token's experts, and lists the choices in a table. Each expert counts those that beat
// it. Keys are compared as integers, so that even NaN gives a valid choice.
#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"
#include "exchange.glsl"
#include "functions.glsl"

layout(constant_id = 2) const uint EXPERTS = 8;
layout(constant_id = 3) const uint USED = 2;
layout(constant_id = 4) const bool BY_SIGMOID = false;
layout(constant_id = 5) const bool NORMALIZE = true;

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) readonly buffer Scores { float data[]; } scores;
layout(binding = 2) readonly buffer Settings { float data[]; } settings;  // each bias, then each scale
layout(binding = 3) writeonly buffer Result { float data[]; } result;
layout(binding = 4) writeonly buffer Table { uint count; uint unused[3]; Row row[]; } table;

// Experts first compete within a GROUP, and then the best USED of each group with each other.
const uint OWN = CEIL_DIV(EXPERTS, THREADS), QUADS = CEIL_DIV(EXPERTS, 4);
const uint GROUP = 32, GROUPS = CEIL_DIV(EXPERTS, GROUP), FINALISTS = CEIL_DIV(GROUPS * USED, GROUP) * GROUP;
const int LOWEST_KEY = -0x7fffffff - 1;  // which fills a group, and beats nothing

shared int keys[GROUPS * GROUP + FINALISTS];
shared float chosen_scores[USED];
shared uint faulty;

int ordered(float x) {
    int bits = floatBitsToInt(x);
    return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

float weight_of(float score) { return BY_SIGMOID ? sigmoid(score) : exp(score - chosen_scores[0]); }

uint finalist(uint expert, uint rank) { return GROUPS * GROUP + expert / GROUP * USED + rank; }

// The number of so many keys that beat the one at `own`. A tie goes to the earlier one.
uint rank_among(uint first, uint count, uint own) {
    uint rank = 0;
    int key = keys[own];
    for (uint group = first; group < first + count; group += GROUP)
        UNROLLED(i, GROUP) rank += uint(keys[group + i] > key - int(group + i < own));
    return rank;
}

void main() {
    uint token = gl_WorkGroupID.x, ranks[OWN];
    float own[OWN], scales[OWN], total = 0.0;
    UNROLLED(i, OWN) {
        uint index = i * THREADS + THREAD, expert = min(index, EXPERTS - 1);
        own[i] = scores.data[token * QUADS * 4 + expert];
        scales[i] = settings.data[EXPERTS + expert];
        int key = ordered(BY_SIGMOID ? sigmoid(own[i]) + settings.data[expert] : own[i]);
        if (index < GROUPS * GROUP) keys[index] = index < EXPERTS ? key : LOWEST_KEY;
    }
    for (uint i = THREAD; i < FINALISTS; i += THREADS) keys[GROUPS * GROUP + i] = LOWEST_KEY;
    if (THREAD == 0) faulty = 0;
    if (token == 0 && THREAD == 0) table.count = step.count * USED;
    if (token >= step.count) return;
    barrier();
    UNROLLED(i, OWN) {
        uint expert = i * THREADS + THREAD;
        ranks[i] = expert < EXPERTS ? rank_among(expert / GROUP * GROUP, GROUP, expert) : EXPERTS;
        if (ranks[i] < USED) keys[finalist(expert, ranks[i])] = keys[expert];
    }
    barrier();
    UNROLLED(i, OWN) {
        if (GROUPS > 1 && ranks[i] < USED) ranks[i] = rank_among(GROUPS * GROUP, FINALISTS, finalist(i * THREADS + THREAD, ranks[i]));
        if (ranks[i] < USED) chosen_scores[ranks[i]] = own[i];
        if ((floatBitsToUint(own[i]) & MAGNITUDE_BITS) >= INFINITY_BITS) atomicOr(faulty, INFINITY_BITS, gl_ScopeWorkgroup, 0, 0);
    }
    barrier();
    if (NORMALIZE) {
        total = BY_SIGMOID ? 1.0e-6 : 0.0;
        UNROLLED(rank, USED) total += weight_of(chosen_scores[rank]);
    } else {
        UNROLLED(i, OWN) if (ranks[i] < EXPERTS) total += weight_of(own[i]);
        total = BY_SIGMOID ? 1.0 : sum_lanes(total, THREADS);
    }
    UNROLLED(i, OWN) if (ranks[i] < USED) {
        uint expert = i * THREADS + THREAD, at = token * CEIL_DIV(2 * USED, 4) * 4 + ranks[i];
        result.data[at] = float(expert);
        result.data[at + USED] = nan_unless_finite(weight_of(own[i]) / total * scales[i], uintBitsToFloat(faulty));
        table.row[token * USED + ranks[i]] = Row(token * USED + ranks[i], expert, 0, 0);
    }
}
