// exchange(v, d) returns the v of thread THREAD ^ d. Every thread of the workgroup must call it.
#ifdef SUBGROUPS

vec4 exchange(vec4 value, uint distance) { return subgroupShuffleXor(value, distance); }
float exchange(float value, uint distance) { return subgroupShuffleXor(value, distance); }

#else

shared vec4 exchanged[THREADS];

vec4 exchange(vec4 value, uint distance) {
    barrier();
    exchanged[THREAD] = value;
    barrier();
    return exchanged[THREAD ^ distance];
}
float exchange(float value, uint distance) { return exchange(vec4(value), distance).x; }

#endif

// Runs `body` for each power of two below `lanes`.
#ifndef SUBGROUPS
#define EACH_DISTANCE(distance, lanes, body) \
    UNROLLED(level, 10) if ((1u << level) < (lanes)) { uint distance = 1u << level; body; }
#else
#define EACH_DISTANCE(distance, lanes, body) { \
    REPEATED(level, 4, { const uint distance = 1u << level; if (distance < (lanes)) body; }) \
    if (16 < (lanes)) { const uint distance = 16; body; } \
    if (32 < (lanes)) for (uint distance = 32; distance < (lanes); distance *= 2) body; \
}
#endif

// Reductions over aligned runs of `lanes` threads. Every thread of a run gets the result.
float sum_lanes(float value, uint lanes) {
    EACH_DISTANCE(distance, lanes, value += exchange(value, distance))
    return value;
}

vec4 sum_lanes(vec4 value, uint lanes) {
    EACH_DISTANCE(distance, lanes, value += exchange(value, distance))
    return value;
}

float max_lanes(float value, uint lanes) {
    EACH_DISTANCE(distance, lanes, value = max(value, exchange(value, distance)))
    return value;
}

// As `max_lanes`, for magnitudes.
float max_or_nan_lanes(float value, uint lanes) {
    EACH_DISTANCE(distance, lanes, value = max_or_nan(value, exchange(value, distance)))
    return value;
}
