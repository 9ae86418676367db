// What each arithmetic instruction does to one 32-bit word. The names are SPIR-V's and GLSL.std.450's.
// Where SPIR-V leaves the result undefined it is POISON, since GPUs differ there.
#include <math.h>
#include <stdint.h>

using Word = uint32_t;
constexpr Word POISON = 0xffa5a5a5;  // a NaN, and a large integer

inline float F(Word a) { return __builtin_bit_cast(float, a); }
inline int32_t S(Word a) { return a; }
inline Word bits(float a) { return __builtin_bit_cast(Word, a); }
inline float from_half(Word a) { return __builtin_bit_cast(_Float16, uint16_t(a)); }
inline Word to_half(float a) { return __builtin_bit_cast(uint16_t, _Float16(a)); }
inline Word low_bits(Word count) { return count < 32 ? (1u << count) - 1 : ~0u; }
inline bool is_field(Word at, Word count) { return at <= 32 && count <= 32 - at; }
inline Word snorm(Word a) { return int32_t(rintf(fminf(fmaxf(F(a), -1), 1) * 127)) & 255; }

template <class A, class B>
inline Word dot(Word a, Word b) {
    return A(a) * B(b) + A(a >> 8) * B(b >> 8) + A(a >> 16) * B(b >> 16) + A(a >> 24) * B(b >> 24);
}

// An unpacking instruction gets the index of its component as `b`.
#define ARITHMETIC(X) \
    X(IAdd, a + b) \
    X(ISub, a - b) \
    X(IMul, a * b) \
    X(UDiv, b ? a / b : POISON) \
    X(UMod, b ? a % b : POISON) \
    X(SDiv, b ? Word(int64_t(S(a)) / S(b)) : POISON) \
    X(SMod, S(a) >= 0 && S(b) > 0 ? a % b : POISON) \
    X(SNegate, -a) \
    X(SAbs, S(a) < 0 ? -a : a) \
    X(UMin, a < b ? a : b) \
    X(UMax, a > b ? a : b) \
    X(SMin, S(a) < S(b) ? a : b) \
    X(SMax, S(a) > S(b) ? a : b) \
    X(UClamp, a < b ? b : a > c ? c : a) \
    X(SClamp, S(a) < S(b) ? b : S(a) > S(c) ? c : a) \
    X(Not, ~a) \
    X(BitwiseAnd, a & b) \
    X(BitwiseOr, a | b) \
    X(BitwiseXor, a ^ b) \
    X(ShiftLeftLogical, b < 32 ? a << b : POISON) \
    X(ShiftRightLogical, b < 32 ? a >> b : POISON) \
    X(ShiftRightArithmetic, b < 32 ? S(a) >> b : POISON) \
    X(BitCount, __builtin_popcount(a)) \
    X(FindILsb, __builtin_ffs(a) - 1) \
    X(FindUMsb, a ? 31 - __builtin_clz(a) : -1) \
    X(BitFieldInsert, is_field(c, d) ? a ^ ((a ^ b << c % 32) & low_bits(d) << c % 32) : POISON) \
    X(BitFieldUExtract, is_field(b, c) ? a >> b % 32 & low_bits(c) : POISON) \
    X(BitFieldSExtract, !is_field(b, c) ? POISON : c ? S(a << (32 - b - c)) >> (32 - c) : 0) \
    X(SDot, (dot<int8_t, int8_t>(a, b))) \
    X(UDot, (dot<uint8_t, uint8_t>(a, b))) \
    X(SUDot, (dot<int8_t, uint8_t>(a, b))) \
    X(IEqual, a == b) \
    X(INotEqual, a != b) \
    X(ULessThan, a < b) \
    X(ULessThanEqual, a <= b) \
    X(UGreaterThan, a > b) \
    X(UGreaterThanEqual, a >= b) \
    X(SLessThan, S(a) < S(b)) \
    X(SLessThanEqual, S(a) <= S(b)) \
    X(SGreaterThan, S(a) > S(b)) \
    X(SGreaterThanEqual, S(a) >= S(b)) \
    X(LogicalAnd, a && b) \
    X(LogicalOr, a || b) \
    X(LogicalNot, !a) \
    X(LogicalEqual, !a == !b) \
    X(LogicalNotEqual, !a != !b) \
    X(Select, a ? b : c) \
    X(FAdd, bits(F(a) + F(b))) \
    X(FSub, bits(F(a) - F(b))) \
    X(FMul, bits(F(a) * F(b))) \
    X(FDiv, bits(F(a) / F(b))) \
    X(Fma, bits(fmaf(F(a), F(b), F(c)))) \
    X(FNegate, a ^ 1u << 31) \
    X(FAbs, a & ~0u >> 1) \
    X(FSign, bits((F(a) > 0) - (F(a) < 0))) \
    X(FMin, bits(fminf(F(a), F(b)))) \
    X(FMax, bits(fmaxf(F(a), F(b)))) \
    X(FClamp, bits(fminf(fmaxf(F(a), F(b)), F(c)))) \
    X(Floor, bits(floorf(F(a)))) \
    X(RoundEven, bits(rintf(F(a)))) \
    X(Exp, bits(expf(F(a)))) \
    X(Exp2, bits(exp2f(F(a)))) \
    X(Log, bits(logf(F(a)))) \
    X(Log2, bits(log2f(F(a)))) \
    X(Sqrt, bits(sqrtf(F(a)))) \
    X(InverseSqrt, bits(1 / sqrtf(F(a)))) \
    X(FOrdEqual, F(a) == F(b)) \
    X(FUnordNotEqual, F(a) != F(b)) \
    X(FOrdLessThan, F(a) < F(b)) \
    X(FOrdLessThanEqual, F(a) <= F(b)) \
    X(FOrdGreaterThan, F(a) > F(b)) \
    X(FOrdGreaterThanEqual, F(a) >= F(b)) \
    X(ConvertSToF, bits(S(a))) \
    X(ConvertUToF, bits(a)) \
    X(ConvertFToS, F(a) >= -0x1p31f && F(a) < 0x1p31f ? int32_t(F(a)) : POISON) \
    X(ConvertFToU, F(a) > -1 && F(a) < 0x1p32f ? Word(F(a)) : POISON) \
    X(FConvert, a) \
    X(RoundToHalf, bits(from_half(to_half(F(a))))) \
    X(PackHalf2x16, to_half(F(a)) | to_half(F(b)) << 16) \
    X(UnpackHalf2x16, bits(from_half(a >> (16 * b & 31)))) \
    X(PackSnorm4x8, snorm(a) | snorm(b) << 8 | snorm(c) << 16 | snorm(d) << 24) \
    X(UnpackSnorm4x8, bits(fmaxf(int8_t(a >> (8 * b & 31)) / 127.0f, -1)))
