// How the columns of a product are cut up, and the form that its activations take.
layout(constant_id = 10) const uint COLUMNS = 128;
layout(constant_id = 11) const uint WIDTH = 128;  // columns in a block: 64 or 128
layout(constant_id = 12) const uint GROUP = 128;  // columns under one weight scale, at most WIDTH
// An activation is ACT_STEP * code - ACT_ZERO, for a code of ACT_PLANES bits.
layout(constant_id = 13) const uint ACT_PLANES = 8;
layout(constant_id = 14) const uint ACT_STEP = 1;
layout(constant_id = 15) const uint ACT_ZERO = 128;
// SQ-format for activations: so many blocks come first, and are int8 whatever the others are.
layout(constant_id = 16) const uint WIDE_BLOCKS = 0;
// SQ-format for weights: each SPAN columns of a row, 32 or 64, have SPAN_HIGHS high weights.
layout(constant_id = 17) const uint HIGH_BITS = 0;
layout(constant_id = 18) const uint SPAN = 32;
layout(constant_id = 19) const uint SPAN_HIGHS = 0;
// If not 0, each 32 activations have a scale of their own, in place of one for their block.
layout(constant_id = 75) const uint ACT_GROUP = 0;

const uint BLOCKS = CEIL_DIV(COLUMNS, WIDTH);
const uint WORDS = WIDTH / 32;
const uint GROUPS = WIDTH / GROUP;
const uint BYTE_ONES = 0x01010101u;
const bool SQ = HIGH_BITS > 0;

bool is_wide(uint block) { return WIDE_BLOCKS > 0 && block < WIDE_BLOCKS; }
uint act_planes(uint block) { return is_wide(block) ? 8 : ACT_PLANES; }
uint act_step(uint block) { return is_wide(block) ? 1 : ACT_STEP; }
int act_zero(uint block) { return is_wide(block) ? 128 : int(ACT_ZERO); }

// For popcount, each plane of a block of activations takes a uvec4, whatever the block's width.
// SQ weights gather single activations, so for them the bytes follow the planes.
const uint PLANE_VECTORS = WIDE_BLOCKS > 0 ? 8 : ACT_PLANES;
const uint POPCOUNT_VECTORS = PLANE_VECTORS + (SQ ? WIDTH / 16 : 0);

// For each weight group, quantized activations come with a uvec2: the bits of their float scale,
// and their integer sum.
float scale_of(uvec2 act_scale) { return uintBitsToFloat(act_scale.x); }
int sum_of(uvec2 act_scale) { return int(act_scale.y); }
