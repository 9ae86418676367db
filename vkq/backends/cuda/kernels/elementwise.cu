// The plain kernel of unary and binary ops, of a look-up by position, of a slice and of a
// concatenation. A thread does one element.
#include "functions.cuh"

constexpr int ACTIVATE = 0, SCALE = 1, SOFT_CAP = 2, LOOK_UP = 3, ADD = 4, SUBTRACT = 5, SLICE = 7, CONCAT = 8;

// `operand_width` is `width`, or 1. A slice's source has that width, and it starts at `constant`.
KERNEL(THREADS) elementwise(const float* source, const float* operand, const Step* step, float* out, int width,
                            int operand_width, float constant) {
    let_next_start();
    wait_for_inputs();
    int token = blockIdx.y, column = blockIdx.x * THREADS + THREAD;
    if (token >= step->count || column >= width) return;
    if (FUNCTION == CONCAT) {  // whose operand has any width
        int first = width - operand_width;
        out[(u64)token * width + column] =
            column < first ? source[(u64)token * first + column] : operand[(u64)token * operand_width + column - first];
        return;
    }
    float x = FUNCTION == SLICE ? source[(u64)token * operand_width + (int)constant + column]
                                : source[(u64)(FUNCTION == LOOK_UP ? step->rows[token].position : token) * width + column];
    if (FUNCTION == ACTIVATE) x = activate(x);
    if (FUNCTION == SCALE) x *= constant;
    if (FUNCTION == SOFT_CAP) x = soft_cap(x, constant);
    if (FUNCTION >= ADD && FUNCTION != SLICE) {
        float y = operand[(u64)token * operand_width + min(column, operand_width - 1)];
        x = FUNCTION == ADD ? x + y : FUNCTION == SUBTRACT ? x - y : ACTIVATION == CLAMPED_SWIGLU ? gated(x, y) : x * y;
    }
    out[(u64)token * width + column] = x;
}
