// Finds the largest logits, for the kernels that sample and score.
#extension GL_KHR_memory_scope_semantics : require
#include "exchange.glsl"

// Plain atomics have device scope, which is a feature of its own once matrix units are enabled.
#define IN_WORKGROUP gl_ScopeWorkgroup, 0, 0

const uint CHUNK = 256;  // logits under one summary
const uint INFINITE_KEY = 0xff800000u;

struct Summary {
    uint key;    // of the largest logit
    uint token;  // the first that has it
    float mass;  // Σ exp(logit - largest)
};

// Keys are integers that sort as their floats do, so atomics can compare them.
uint key_of(float x) {
    uint bits = floatBitsToUint(x);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float float_of(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key & 0x7fffffffu : ~key); }

// Keeps the larger key, and of equal ones the lower token.
void keep_best(inout uvec2 best, uint key, uint token) {
    if (key > best.x || (key == best.x && token < best.y)) best = uvec2(key, token);
}

shared uint best_key, best_token;

uvec2 best_of_workgroup(uvec2 best) {
    barrier();
    if (THREAD == 0) {
        best_key = 0;
        best_token = ~0u;
    }
    barrier();
    if (best.x != 0) atomicMax(best_key, best.x, IN_WORKGROUP);
    barrier();
    if (best.x == best_key) atomicMin(best_token, best.y, IN_WORKGROUP);
    barrier();
    return uvec2(best_key, best_token);
}
