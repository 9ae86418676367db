#version 450
// Looks up each row's token. A workgroup decodes one block of it, and undoes the rotation.
#include "common.glsl"
#include "shape.glsl"
#include "weights.glsl"
#include "exchange.glsl"

layout(constant_id = 2) const uint OUTPUTS = 128;
layout(constant_id = 3) const bool ROTATE = false;
layout(constant_id = 4) const bool POSITIONS = false;

layout(binding = 1) readonly buffer STEP_BLOCK;
layout(binding = 2) writeonly buffer Result { float data[]; } result;
layout(binding = 3) writeonly buffer History { uint data[]; } history;  // tokens, by cache slot
layout(binding = 4) readonly buffer Positions { float data[]; } positions;

float stored_scale(uint at, uint index) {
    if (SCALES == FULL_SCALES) return uintBitsToFloat(weights.data[at + index]);
    return unpackHalf2x16(weights.data[at + index / 2])[index % 2];
}

float weight_at(uint row, uint block, uint column) {
    uint location = locate(row, block), mode = location & 15, first = (location >> 4) * 32 + row % 32;
    if (DENSE) return decode_floats(weights.data[(first + column / 8 * 32) * 4 + column % 8 / 2])[column % 2];
    uint code = 0, bit = column % 4 * 8 + column % 32 / 4;
    UNROLLED(p, MAX_PLANES) if (p < planes_of(mode))
        code |= (weights.data[(first + p * 32) * WORDS + column / 32] >> bit & 1) << p;
    if (mode == TERNARY) code = code < 2 ? 1 : 2 * (code & 1);
    float weight = float(step_of(mode) * int(code) - zero_of(mode)) - CENTER;
    uint index = scale_index(row, block) + (ROW_SCALE ? 0 : column / GROUP);
    float scale = SCALES == NO_SCALES ? 1.0 : stored_scale(push.scales_at, index);
    float offset = OFFSETS ? stored_scale(push.offsets_at, index) : 0.0;
    return ZERO_POINTS ? (weight - offset) * scale : weight * scale + offset;
}

void main() {  // THREADS is 64
    uint block = gl_WorkGroupID.x, token = gl_WorkGroupID.y;
    Row own = step.row[token];
    uint row = own.token - push.first_row;
    if (token >= step.count || row >= push.rows) return;  // it may be in another shard of the table
    if (block == 0 && THREAD == 0) history.data[own.slot] = own.token;

    vec4 x = vec4(0);
    UNROLLED(i, WIDTH / 64) x[i] = weight_at(row, block, i * 64 + THREAD);
    if (ROTATE) {
        x.xy = vec2(x.x + x.y, x.x - x.y) * inversesqrt(float(WIDTH));
        UNROLLED(level, 6) x = ((THREAD >> level & 1) == 0 ? x : -x) + exchange(x, 1u << level);
    }
    UNROLLED(i, WIDTH / 64) {
        uint column = block * WIDTH + i * 64 + THREAD;
        if (column >= OUTPUTS) continue;
        if (POSITIONS) x[i] += positions.data[own.position * OUTPUTS + column];
        result.data[token * push.out_stride + column] = x[i];
    }
}
