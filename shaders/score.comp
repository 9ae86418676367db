#version 450
// Gives the log-probabilities of each row's token and of the likeliest ones: see dispatch/scores.py.
// Each round takes the best of the chunks' bests, and puts that chunk's next best in its place.
// A summary belongs to one thread, so no other has to see it change.
#include "common.glsl"
#include "ranking.glsl"

const uint RING = 4, ALTERNATIVES = 20;

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) readonly buffer Kept { float data[]; } kept;
layout(binding = 2) buffer Summaries { Summary data[]; } summaries;
layout(binding = 3) writeonly buffer Records { uint data[]; } records;

layout(push_constant) uniform Push { uint vocabulary; } push;

uint row, chunks;

uvec2 best_of_chunks() {
    uvec2 best = uvec2(0, ~0u);
    for (uint c = THREAD; c < chunks; c += THREADS)
        keep_best(best, summaries.data[row * chunks + c].key, summaries.data[row * chunks + c].token);
    return best_of_workgroup(best);
}

void replace(uvec2 taken) {
    uint chunk = taken.y / CHUNK;
    uvec2 next = uvec2(0, ~0u);
    for (uint token = chunk * CHUNK + THREAD; token < min((chunk + 1) * CHUNK, push.vocabulary); token += THREADS) {
        uint key = key_of(kept.data[row * push.vocabulary + token]);
        if (key < taken.x || (key == taken.x && token > taken.y)) keep_best(next, key, token);
    }
    next = best_of_workgroup(next);
    if (chunk % THREADS == THREAD) summaries.data[row * chunks + chunk] = Summary(next.x, next.y, 0.0);
}

void main() {
    row = gl_WorkGroupID.x;
    if (row >= step.count) return;
    chunks = CEIL_DIV(push.vocabulary, CHUNK);
    Row state = step.row[row];
    uint record = (row * RING + state.position % RING) * (1 + 2 * ALTERNATIVES);

    uvec2 best = best_of_chunks();
    bool finite = best.x < INFINITE_KEY;
    float largest = float_of(best.x), mass = 0.0;
    for (uint c = THREAD; c < chunks; c += THREADS) {
        Summary chunk = summaries.data[row * chunks + c];
        mass += chunk.mass * exp(float_of(chunk.key) - largest);
    }
    float log_mass = log(sum_lanes(mass, THREADS));
    float own = kept.data[row * push.vocabulary + state.token] - largest - log_mass;
    if (THREAD == 0) records.data[record] = finite ? floatBitsToUint(own) : MAGNITUDE_BITS;

    for (uint i = 0; finite && i < min(ALTERNATIVES, push.vocabulary); ++i) {
        if (THREAD == 0) {
            records.data[record + 1 + i] = best.y;
            records.data[record + 1 + ALTERNATIVES + i] = floatBitsToUint(float_of(best.x) - largest - log_mass);
        }
        replace(best);
        best = best_of_chunks();
    }
}
