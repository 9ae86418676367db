// Online-softmax attention for HEADS query heads of one KV head. HEAD_LANES threads take a position,
// eight elements each, four positions at a time.
#include "soft_cap.glsl"

layout(constant_id = 50) const uint HEAD_LANES = 16;  // HEAD_SIZE / 8, rounded up to a power of two
layout(constant_id = 54) const float CAP = 0.0;  // if not 0, a soft cap on the scaled scores

#ifdef SUBGROUPS
#define TEAM SUBGROUP  // threads that merge their results before shared memory is used
#else
#define TEAM HEAD_LANES
#endif
const uint TEAMS = THREADS / TEAM;
const uint POSITIONS_AT_ONCE = THREADS / HEAD_LANES * 4;

shared vec4 team_values[TEAMS * HEADS * HEAD_LANES * 2];
shared vec2 team_weights[TEAMS * HEADS];  // the largest score, and Σ exp2(score - largest)

vec4 q[HEADS][2], weighted[HEADS][2];
float largest[HEADS], mass[HEADS];

uint own_vector() { return min(THREAD % HEAD_LANES, HEAD_VECTORS - 1); }

// `scale` includes log2(e), since the softmax uses exp2.
void start_head(uint h, vec4 first, vec4 second, float scale) {
    if (THREAD % HEAD_LANES >= HEAD_VECTORS) scale = 0.0;
    q[h] = vec4[](scale * first, scale * second);
    weighted[h] = vec4[](vec4(0), vec4(0));
    largest[h] = LOWEST;
    mass[h] = 0.0;
}

// Eight elements come as halves; or with BYTES as two words of int8, and their line's largest magnitude.
// A byte in the low bits of the half 1024.0 needs no conversion from an integer.
vec4 elements_of(uvec4 stored, uint second) {
    if (!BYTES) return widen(second == 0 ? stored.xy : stored.zw);
    return widen(uvec2(stored[second], stored[second] >> 8) & 0x00ff00ffu ^ 0x64806480u).xzyw - 1152.0;
}

float factor_of(uvec4 stored) { return BYTES ? uintBitsToFloat(stored.z) * (1.0 / 127) : 1.0; }

void attend(uvec4 keys[4], uvec4 values[4], bvec4 seen) {
    UNROLLED(h, HEADS) {
        vec4 scores;
        UNROLLED(i, 4)
            scores[i] = (dot(q[h][0], elements_of(keys[i], 0)) + dot(q[h][1], elements_of(keys[i], 1))) * factor_of(keys[i]);
        scores = sum_lanes(scores, HEAD_LANES);
        scores = mix(vec4(LOWEST), CAP == 0.0 ? scores : soft_cap(scores, CAP), seen);
        float top = max(largest[h], max4(scores)), shrink = exp2(largest[h] - top);
        vec4 shares = mix(vec4(0), exp2(scores - top), seen);
        largest[h] = top;
        mass[h] = mass[h] * shrink + sum4(shares);
        UNROLLED(i, 2) weighted[h][i] *= shrink;
        UNROLLED(i, 4) {
            float share = shares[i] * factor_of(values[i]);
            weighted[h][0] += share * elements_of(values[i], 0);
            weighted[h][1] += share * elements_of(values[i], 1);
        }
    }
}

void merge_in_team() {
    UNROLLED(h, HEADS) {
        float top = largest[h];
        UNROLLED(level, 7) if (HEAD_LANES << level < TEAM) top = max(top, exchange(top, HEAD_LANES << level));
        float shrink = exp2(largest[h] - top);
        mass[h] *= shrink;
        UNROLLED(i, 2) weighted[h][i] *= shrink;
        UNROLLED(level, 7) if (HEAD_LANES << level < TEAM) {
            mass[h] += exchange(mass[h], HEAD_LANES << level);
            UNROLLED(i, 2) weighted[h][i] += exchange(weighted[h][i], HEAD_LANES << level);
        }
        uint team = THREAD / TEAM * HEADS + h;
        if (THREAD % TEAM < HEAD_LANES)
            UNROLLED(i, 2) team_values[(team * HEAD_LANES + THREAD % TEAM) * 2 + i] = weighted[h][i];
        if (THREAD % TEAM == 0) team_weights[team] = vec2(top, mass[h]);
    }
}

struct Merged {
    float value;  // before it is divided by the mass
    float mass;
    float largest;
};

// Of the teams that had work, if the first round had so many positions. A barrier comes first.
Merged merge_teams(uint h, uint element, uint positions) {
    uint teams = min(CEIL_DIV(positions, TEAM / HEAD_LANES * 4), TEAMS);
    Merged all = Merged(0.0, 0.0, LOWEST);
    for (uint first = 0; first < teams; first += 4) {
        vec4 values, masses, tops;
        UNROLLED(i, 4) {
            uint team = min(first + i, teams - 1) * HEADS + h;
            values[i] = team_values[team * HEAD_LANES * 2 + element / 4][element % 4];
            tops[i] = team_weights[team].x;
            masses[i] = team_weights[team].y;
        }
        float top = max(all.largest, max4(tops)), shrink = exp2(all.largest - top);
        vec4 shares = mix(vec4(0), exp2(tops - top), lessThan(first + uvec4(0, 1, 2, 3), uvec4(teams)));
        all = Merged(all.value * shrink + dot(shares, values), all.mass * shrink + dot(shares, masses), top);
    }
    return all;
}
