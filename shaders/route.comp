#version 450
// Chooses one token's experts, and lists the choices in a table. Each expert counts those that beat
// it. Keys are compared as integers, so that even NaN gives a valid choice.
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

const uint OWN = CEIL_DIV(EXPERTS, THREADS);

shared int keys[EXPERTS];
shared uint chosen[USED];
shared float chosen_scores[USED];

int ordered(float x) {
    int bits = floatBitsToInt(x);
    return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

float weight_of(float score) { return BY_SIGMOID ? sigmoid(score) : exp(score - chosen_scores[0]); }

void main() {
    uint token = gl_WorkGroupID.x;
    if (token == 0 && THREAD == 0) table.count = step.count * USED;
    if (token >= step.count) return;
    float own[OWN], largest = 0.0, total = 0.0;
    UNROLLED(i, OWN) {
        uint expert = min(i * THREADS + THREAD, EXPERTS - 1);
        own[i] = scores.data[token * CEIL_DIV(EXPERTS, 4) * 4 + expert];
        largest = max_or_nan(largest, magnitude(own[i]));
        if (expert == i * THREADS + THREAD) keys[expert] = ordered(BY_SIGMOID ? sigmoid(own[i]) + settings.data[expert] : own[i]);
    }
    barrier();
    UNROLLED(i, OWN) if (i * THREADS + THREAD < EXPERTS) {
        uint expert = i * THREADS + THREAD, rank = 0;
        int key = keys[expert];
        for (uint other = 0; other < EXPERTS; ++other) rank += uint(keys[other] > key - int(other < expert));
        if (rank < USED) {
            chosen[rank] = expert;
            chosen_scores[rank] = own[i];
        }
    }
    barrier();
    UNROLLED(i, OWN) if (i * THREADS + THREAD < EXPERTS) total += weight_of(own[i]);
    // One sum serves both: it is not finite if any score is not.
    total = sum_lanes(nan_unless_finite(total, largest), THREADS);
    if (THREAD >= USED) return;

    float divisor = !BY_SIGMOID && !NORMALIZE ? total : NORMALIZE ? (BY_SIGMOID ? 1.0e-6 : 0.0) : 1.0;
    if (NORMALIZE) for (uint rank = 0; rank < USED; ++rank) divisor += weight_of(chosen_scores[rank]);
    uint expert = chosen[THREAD], at = token * CEIL_DIV(2 * USED, 4) * 4 + THREAD;
    result.data[at] = float(expert);
    result.data[at + USED] = nan_unless_finite(weight_of(chosen_scores[THREAD]) / divisor * settings.data[EXPERTS + expert], total);
    table.row[token * USED + THREAD] = Row(token * USED + THREAD, expert, 0, 0);
}
