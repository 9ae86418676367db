#version 450
// A matrix times 1 to 8 tokens.
#include "decode.glsl"

void main() {
    uint pair = gl_WorkGroupID.x * PAIRS + THREAD % PAIRS, slice = THREAD / PAIRS;
    if (EXPERT_ROWS > 0) {
        if (FIRST_TOKEN >= step.count || !choose_expert(FIRST_TOKEN)) return;
        choose_input(step.row[FIRST_TOKEN].token);
    }
    request_operands(pair);
    take_input();
    EpilogueInputs operands;
    if (slice < TOKENS) operands = load_epilogue_inputs(FIRST_TOKEN + slice, pair);
    multiply_pair(pair);
    for (uint token = slice; token < TOKENS; token += SLICES) {
        if (TOKENS > SLICES) operands = load_epilogue_inputs(FIRST_TOKEN + token, pair);
        apply_epilogue(FIRST_TOKEN + token, pair, sum_of_slices(token), input_factor(token), operands);
    }
}
