// Turns what a format with a code table or a vector table stores into the codes of its mode.
layout(constant_id = 68) const uint TRUTH_0 = 0;
layout(constant_id = 69) const uint TRUTH_1 = 0;
layout(constant_id = 70) const uint TRUTH_2 = 0;
layout(constant_id = 71) const uint TRUTH_3 = 0;
layout(constant_id = 72) const uint GRID_COLUMNS = 0;
layout(constant_id = 73) const uint INDEX_BITS = 0;
// If not 0, the vector table has so many pairs of words, and is read from shared memory.
layout(constant_id = 74) const uint SHARED_GRID = 0;

// Functions of one to four planes, from their truth tables. Those are constants, so most of this folds away.
#define EITHER(plane, set, clear) (((set) & (plane)) | ((clear) & ~(plane)))
#define OF_1(truth, p) EITHER(p.x, 0 - ((truth) >> 1 & 1), 0 - ((truth) & 1))
#define OF_2(truth, p) EITHER(p.y, OF_1((truth) >> 2, p), OF_1(truth, p))
#define OF_3(truth, p) EITHER(p.z, OF_2((truth) >> 4, p), OF_2(truth, p))
#define OF_4(truth, p) EITHER(p.w, OF_3((truth) >> 8, p), OF_3(truth, p))

// Looks up 32 codes at once, with no load: each bit of an entry is a function of its code's bits.
uint[8] table_planes(const uvec4 p) {
    return uint[8](OF_4(TRUTH_0, p), OF_4(TRUTH_0 >> 16, p), OF_4(TRUTH_1, p), OF_4(TRUTH_1 >> 16, p),
                   OF_4(TRUTH_2, p), OF_4(TRUTH_2 >> 16, p), OF_4(TRUTH_3, p), OF_4(TRUTH_3 >> 16, p));
}

#ifdef STAGES_GRID
shared uvec2 shared_grid[SHARED_GRID + 1];

// A barrier must follow.
void stage_grid() {
    if (SHARED_GRID > 0)
        for (uint i = THREAD; i < SHARED_GRID; i += THREADS) shared_grid[i] = weights2.data[push.map_at / 2 + i];
}
#endif

uvec2 grid_entry(uint index) {
#ifdef STAGES_GRID
    if (SHARED_GRID > 0) return GRID_COLUMNS == 8 ? shared_grid[index] : uvec2(shared_grid[index / 2][index % 2]);
#endif
    return GRID_COLUMNS == 8 ? weights2.data[push.map_at / 2 + index] : uvec2(weights.data[push.map_at + index]);
}

const uint WORD_VECTORS = 8 - GRID_COLUMNS / 8 * 4;

// The codes of 32 columns, a byte each.
uint[8] vector_codes(Strip strip, uint word) {
    uint signs = CODE_PLANES > WORD_VECTORS / 4 ? strip.plane[STORED_PLANES - 1][word] : 0, codes[8];
    if (SPARE_BITS != 0) {  // eight signs have even parity
        uint parity = signs ^ signs >> 16;
        parity ^= parity >> 8;
        signs ^= ((parity ^ parity >> 1) & 0x55u) << 25;
    }
    UNROLLED(v, WORD_VECTORS) {
        uint index = strip.plane[v / 4][word] >> v % 4 * 8 & 255, in_block = strip.first_word + word;
        uint at = GROUPS * SUB_BITS + (in_block * WORD_VECTORS + v) * INDEX_BITS;
        if (INDEX_BITS > 0) index |= field_at(strip.scales, at, INDEX_BITS) << 8;
        if (SPARE_BITS == SPARE_INDEX) index |= (SPARE_SIGNS(strip, word) >> 2 * v & 1) << 8;
        if (SPARE_BITS == INDEX_IN_SUB_SCALE) index |= (strip.scales[0] >> SUB_BITS * in_block & 8) << 8;
        uint quad = v * 8 / WORD_VECTORS;
        uvec2 negative = uvec2(signs) >> quad + uvec2(0, 1) & BYTE_ONES;
        // This mirrors a byte about 128. None is 0, so none carries.
        uvec2 bytes = (grid_entry(index) ^ negative * 255) + negative;
        codes[quad] = bytes.x;
        if (GRID_COLUMNS == 8) codes[(quad + 1) % 8] = bytes.y;
    }
    return codes;
}

// The planes of the mode, for 32 columns of a code table.
uint[8] table_planes(Strip strip, uint word) {
    return table_planes(uvec4(strip.plane[0][word], strip.plane[1][word], strip.plane[2][word], strip.plane[3][word]));
}
