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

float weight_at(uint row, uint block, uint column) {
    if (DENSE) {
        uint first = (locate(row, block) >> 4) * 32 + row % 32;
        return decode_floats(weights.data[(first + column / 8 * 32) * 4 + column % 8 / 2])[column % 2];
    }
    Strip strip = load_word(row, block, column / 32);
    int code = int(code_bytes(codes_of(strip, 0), column % 32 / 4, MAX_FIELD) >> column % 4 * 8 & 255);
    vec2 line = line_of(strip, column % 32 / GROUP);
    return line.x * (float(step_of(strip.mode) * code - zero_of(strip.mode)) - CENTER) + line.y;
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
