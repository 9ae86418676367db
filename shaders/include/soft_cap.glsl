// cap * tanh(x / cap). Some drivers' own tanh gives NaN for large inputs.
vec4 soft_cap(vec4 x, float cap) {
    vec4 decay = exp(abs(x) * (-2.0 / cap));
    return sign(x) * cap * (1.0 - decay) / (1.0 + decay);
}
