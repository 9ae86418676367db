// Looks up each row's token, and undoes the table's rotation. A thread decodes four columns.
#include "weights.cuh"

KERNEL(THREADS) embed(Matrix table, const float* positions, const Step* step, float* out, int* history) {
    let_next_start();
    wait_for_inputs();
    if ((int)blockIdx.y >= step->count) return;
    Row own = step->rows[blockIdx.y];
    int column = 4 * (blockIdx.x * THREADS + THREAD), block = min(column / WIDTH, BLOCKS - 1),
        quad = column % WIDTH / 4;
    if (column == 0) history[own.slot] = own.token;

    float x[4];
    if constexpr (DENSE) {
        UNROLLED(c, 4)
            x[c] = load_float<TABLE_TYPE>(table.planes,
                                          ((u64)own.token * BLOCKS + block) * WIDTH + 4 * quad + c);
    } else {
        Strip strip = load_strip(table, own.token, block);
        u32 codes = 0;
        float2 affine = {};
        UNROLLED(word, WORDS)
            UNROLLED(j, 8)
                if (quad == 8 * word + j) codes = Codes(table, strip, word).quad(j);
        for_each_high(strip, [&](int at, int high) {
            if (at / 4 == quad) codes += (u32)high << at % 4 * 8;
        });
        UNROLLED(group, GROUPS)
            if (4 * quad / GROUP == group) affine = scale_and_offset(table, strip, group);
        UNROLLED(c, 4) x[c] = affine.x * (codes >> 8 * c & 255) + affine.y;
    }
    if (ROTATE) rotate<WIDTH / 4>(x);
    UNROLLED(c, 4)
        if (column + c < OUTPUTS) {
            if (ROTATE) x[c] *= ROTATION_FACTOR;
            if (positions) x[c] += positions[(u64)own.position * OUTPUTS + column + c];
            out[(u64)blockIdx.y * OUTPUTS + column + c] = x[c];
        }
}
