// The logit of a token that a grammar rules out is the lowest finite float.
#define MASKED uintBitsToFloat(0xff7fffffu)

// Whether a logit is finite and not masked.
bool is_ordinary(float x) { return (floatBitsToUint(x) & 0x7fffffffu) < 0x7f7fffffu; }
