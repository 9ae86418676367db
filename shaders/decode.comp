#version 450
// A matrix times 1 to 8 tokens.
#include "decode.glsl"

void main() {
    uint pair = gl_WorkGroupID.x * PAIRS + THREAD % PAIRS, slice = THREAD / PAIRS;
    request_operands(pair);
    take_input();
    Fetched fetched;
    if (slice < TOKENS) fetched = fetch_for_finish(slice, pair);
    multiply_pair(pair);
    for (uint token = slice; token < TOKENS; token += SLICES) {
        if (TOKENS > SLICES) fetched = fetch_for_finish(token, pair);
        finish(token, pair, sum_of_slices(token), input_factor(token), fetched);
    }
}
