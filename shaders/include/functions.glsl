// The functions of one number that epilogues and the elementwise kernel share.
const uint SILU = 0, RELU2 = 1, GELU_TANH = 2, SIGMOID = 3, CLAMPED_SWIGLU = 4;
layout(constant_id = 31) const uint ACTIVATION = 0;

float sigmoid(float x) { return nan_unless_finite(1.0 / (1.0 + exp(min(-x, 80.0))), x); }

float activate(float x) {
    if (ACTIVATION == SIGMOID) return sigmoid(x);
    if (ACTIVATION == RELU2) return max(x, 0.0) * x;
    float slope = ACTIVATION == SILU ? x : 1.5957691216 * (x + 0.044715 * x * x * x);
    return x / (1.0 + exp(min(-slope, 80.0)));
}

float gated(float gate, float up) {
    if (ACTIVATION != CLAMPED_SWIGLU) return activate(gate) * up;
    float low = min(gate, 7.0);
    return nan_unless_finite(low * sigmoid(1.702 * low) * (clamp(up, -7.0, 7.0) + 1.0), gate + up);
}
