// Gives rows of dense weights the type and the padding that their products want.
#include "common.cuh"

KERNEL(THREADS) convert(const void* source, int columns, void* out, int stride, int* overflowed) {
    for (int column = THREAD; column < stride; column += THREADS) {
        float value =
            column < columns ? load_float<SOURCE_TYPE>(source, (u64)blockIdx.x * columns + column) : 0.0f;
        if (OUT_TYPE == F16 && fabsf(value) > 65504.0f && fabsf(value) < 3.4e38f) *overflowed = 1;
        store_float<OUT_TYPE>(out, (u64)blockIdx.x * stride + column, value);
    }
}
