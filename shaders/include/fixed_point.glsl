// A vector that workgroups add to with atomics. Integer sums don't depend on their order, so results
// repeat. The high words count sixteenths, and the low ones, which follow them all, 2^-28.
// Up to 127 terms fit. One that is not finite, or 2^20 or more, sets the low word's top bit.
#ifndef FIXED_POINT_GLSL
#define FIXED_POINT_GLSL

const uint LOW_BITS = 24, OUT_OF_RANGE = 0x80000000u, LIMIT_BITS = 0x49800000u;

uvec2 to_fixed_point(float x) {
    if ((floatBitsToUint(x) & MAGNITUDE_BITS) >= LIMIT_BITS) return uvec2(0, OUT_OF_RANGE);
    float high = floor(16.0 * x);
    return uvec2(int(high), roundEven((16.0 * x - high) * (1 << LOW_BITS)));
}

float from_fixed_point(uint high, uint low) {
    float rest = float(low & (1 << LOW_BITS) - 1) * (1.0 / 16 / (1 << LOW_BITS));
    float x = float(int(high + (low >> LOW_BITS))) * (1.0 / 16) + rest;
    return uintBitsToFloat(floatBitsToUint(x) | uint(int(low) >> 31));  // all ones are NaN
}
#endif
