#version 450
// The Hadamard transform of BLOCK columns of one token, which may be more than a matrix's block.
#include "common.glsl"
#include "exchange.glsl"

layout(constant_id = 2) const uint BLOCK = 1024;
layout(constant_id = 3) const uint WIDTH = 1024;
layout(constant_id = 4) const bool NORM = false;
layout(constant_id = 5) const bool PERMUTE = false;
layout(constant_id = 6) const bool INVERSE = false;  // the factors come after the transform

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) readonly buffer Source { vec4 data[]; } source;
layout(binding = 2) readonly buffer Table { vec4 data[]; } table;  // the factors, then the order
layout(binding = 3) writeonly buffer Result { vec4 data[]; } result;

layout(push_constant) uniform Push { float eps; } push;

const uint QUADS = BLOCK / 4, OWN = CEIL_DIV(QUADS, THREADS);

void main() {
    if (gl_WorkGroupID.y >= step.count) return;
    uint row = gl_WorkGroupID.y * WIDTH / 4, first = gl_WorkGroupID.x * QUADS + THREAD % QUADS;
    vec4 x[OWN], factors[OWN];
    UNROLLED(i, OWN) {
        uint quad = first + i * THREADS;
        uvec4 from = PERMUTE ? uvec4(table.data[WIDTH / 4 + quad]) : uvec4(0);
        if (PERMUTE) UNROLLED(c, 4) x[i][c] = source.data[row + from[c] / 4][from[c] % 4];
        else x[i] = source.data[row + quad];
        factors[i] = table.data[quad];
        if (!INVERSE) x[i] *= factors[i];
        x[i] = x[i].xxzz + vec4(1, -1, 1, -1) * x[i].yyww;
        x[i] = x[i].xyxy + vec4(1, 1, -1, -1) * x[i].zwzw;
    }
    float squares = 0.0;
    if (NORM) for (uint quad = THREAD; quad < WIDTH / 4; quad += THREADS) squares += dot(source.data[row + quad], source.data[row + quad]);
    float factor = NORM ? inverse_rms(sum_lanes(squares, THREADS) / WIDTH, push.eps) : 1.0;

    UNROLLED(i, OWN)
        EACH_DISTANCE(distance, min(QUADS, THREADS), x[i] = ((THREAD & distance) == 0 ? x[i] : -x[i]) + exchange(x[i], distance))
    UNROLLED(level, 2) UNROLLED(i, OWN) if ((1u << level) < OWN && (i >> level & 1) == 0) {
        uint other = (i | 1u << level) % OWN;
        vec4 difference = x[i] - x[other];
        x[i] += x[other];
        x[other] = difference;
    }
    UNROLLED(i, OWN) if (THREAD < QUADS) result.data[row + first + i * THREADS] = x[i] * factor * (INVERSE ? factors[i] : vec4(1));
}
