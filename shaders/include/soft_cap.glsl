// cap * tanh(x / cap), but NaN for an infinity. Some drivers' own tanh gives NaN for large inputs.
vec4 soft_cap(vec4 x, float cap) {
    vec4 decay = exp(abs(x) * (-2.0 / cap)), y = sign(x) * cap * (1.0 - decay) / (1.0 + decay);
    REPEATED(i, 4, y[i] = nan_unless_finite(y[i], x[i]))
    return y;
}
