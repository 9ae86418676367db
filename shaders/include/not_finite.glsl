// Keeps NaN and infinity alive, so that an overflow reaches the logits and is reported there.
// These work on bits: GLSL's max and isnan may drop a NaN, and a compiler may fold x - x or 0 * x.
const uint MAGNITUDE_BITS = 0x7fffffffu, INFINITY_BITS = 0x7f800000u;
const uint HALF_OVERFLOW_BITS = 0x477ff000u;  // 65520, the least float that rounds to no finite half

// The larger of two magnitudes. Their bits sort as they do, with NaN above infinity.
float max_or_nan(float a, float b) { return uintBitsToFloat(max(floatBitsToUint(a), floatBitsToUint(b))); }

float magnitude(float x) { return uintBitsToFloat(floatBitsToUint(x) & MAGNITUDE_BITS); }

float max_magnitude(vec4 v) {
    uvec4 bits = floatBitsToUint(v) & MAGNITUDE_BITS;
    return uintBitsToFloat(max(max(bits.x, bits.y), max(bits.z, bits.w)));
}

// `result`, or NaN if `source` is not finite.
float nan_unless_finite(float result, float source) {
    bool finite = (floatBitsToUint(source) & MAGNITUDE_BITS) < INFINITY_BITS;
    return uintBitsToFloat(finite ? floatBitsToUint(result) : MAGNITUDE_BITS);
}

// A norm's factor. Squares that overflowed would make it 0, and the result plausible.
float inverse_rms(float mean_square, float eps) {
    return nan_unless_finite(inversesqrt(mean_square + eps), mean_square);
}

// Two halves, which are NaN if either is out of range. packHalf2x16 may saturate instead, and a
// softmax would ignore a key whose infinity makes its score negative.
uint halves_or_nan(vec2 v) {
    uvec2 bits = floatBitsToUint(v) & MAGNITUDE_BITS;
    return max(bits.x, bits.y) < HALF_OVERFLOW_BITS ? packHalf2x16(v) : 0x7e007e00u;
}
