#version 450
// The gated delta rule, for one run of rows. A workgroup keeps COLUMNS columns of one head's state in
// registers, LANES threads to a column, and takes the rows' inputs through shared memory.
// With TAPS, a run is one row and a workgroup has the whole head. It then also does the convolution
// before the rule, and the gated norm after it.
#include "common.glsl"
#include "exchange.glsl"
#include "delta.glsl"

layout(constant_id = 7) const uint COLUMNS = 16;
layout(constant_id = 8) const uint CHUNK = 1;  // rows in shared memory; at most COLUMNS
layout(constant_id = 9) const uint TAPS = 0;

layout(binding = 3) readonly buffer Betas { float data[]; } betas;
layout(binding = 4) readonly buffer Alphas { float data[]; } alphas;
layout(binding = 5) readonly buffer Gates { float data[]; } gates;
layout(binding = 6) buffer State { vec4 data[]; } state;
layout(binding = 7) writeonly buffer Result { float data[]; } result;

layout(push_constant) uniform Push {
    uint taps_at;
    uint inputs_at;
    uint rates_at;
    uint gains_at;
    uint matrices_at;
    float eps;
} push;

const uint LANES = 4;
const uint OWN = KEY_QUADS / LANES;
const uint LINE = 2 * KEY_QUADS + COLUMNS / 4;  // a row's query, its key, and these columns of its value

struct Scalars {
    float decay, beta, query_factor, key_factor, query_dot_key;
};

shared vec4 lines[CHUNK * LINE];
shared Scalars scalars[CHUNK];
shared vec4 outputs[COLUMNS / 4];

uint head, first_column;
vec4 matrix[OWN];

// Where a quad of a line lies in a row of the source.
uint source_quad(uint index) {
    if (index < 2 * KEY_QUADS) return (index / KEY_QUADS * KEY_HEADS + key_head_of(head)) * KEY_QUADS + index % KEY_QUADS;
    return 2 * KEY_HEADS * KEY_QUADS + (head * VALUE_SIZE + first_column) / 4 + index - 2 * KEY_QUADS;
}

uint matrix_at(uint slot, uint i) {
    return push.matrices_at / 4 + (((slot * VALUE_HEADS + head) * OWN + i) * VALUE_SIZE + first_column) * LANES + THREAD;
}

void store_matrix(uint slot) { UNROLLED(i, OWN) state.data[matrix_at(slot, i)] = matrix[i]; }

// The lines are as short_conv.comp keeps them. The new input takes a line that no head still reads.
vec4 convolve(Run run, uint index, vec4 x) {
    const uint taps = max(TAPS, 1);
    uint quad = source_quad(index), inputs = push.inputs_at / 4 + quad;
    bool first_of_key = TILED ? head < KEY_HEADS : head % SHARING == 0;
    bool keeps = index >= 2 * KEY_QUADS || first_of_key;
    // All loads come first: a store to the same buffer would make those after it wait.
    vec4 y = vec4(0), held[TAPS + 1];
    UNROLLED(tap, TAPS) {
        held[tap] = tap == TAPS - 1 ? x : state.data[inputs + (run.source * TAPS + (run.position + 1 + tap) % taps) * SOURCE_QUADS];
        if (tap < TAPS - 1 && run.position == 0) held[tap] = vec4(0);
        y += held[tap] * state.data[push.taps_at / 4 + tap * SOURCE_QUADS + quad];
    }
    if (keeps) UNROLLED(tap, TAPS) {
        uint line = (run.position + 1 + tap) % taps;
        if (tap == TAPS - 1 || run.source != run.target || run.position == 0)
            state.data[inputs + (run.target * TAPS + line) * SOURCE_QUADS] = held[tap];
        if (run.snapshot_rows == 1) state.data[inputs + (run.snapshot * TAPS + line) * SOURCE_QUADS] = held[tap];
    }
    return vec4(activate(y.x), activate(y.y), activate(y.z), activate(y.w));
}

// The threads of each column do one row of the chunk. Those that have none repeat the last.
void find_scalars(uint index, float a, float b, vec4 rates) {
    vec4 sums = vec4(0);
    barrier();
    UNROLLED(i, OWN) {
        uint quad = index * LINE + i * LANES + THREAD % LANES;
        vec4 q = lines[quad], k = lines[quad + KEY_QUADS];
        sums.xyz += vec3(dot(q, q), dot(k, k), dot(q, k));
    }
    sums = sum_lanes(sums, LANES);
    if (THREAD == index * LANES) {
        float query_factor = inverse_rms(sums.x, 1.0e-6) * inversesqrt(float(KEY_SIZE));
        scalars[index] = Scalars(decay_of(a, rates, head), sigmoid(b), query_factor, inverse_rms(sums.y, 1.0e-6), sums.z);
    }
    barrier();
}

// Returns this column's output. That follows from the old state, so one exchange serves both sums.
float advance(uint index) {
    Scalars own = scalars[index];
    vec4 key[OWN], with_query = vec4(0), with_key = vec4(0);
    UNROLLED(i, OWN) {
        uint quad = index * LINE + i * LANES + THREAD % LANES;
        key[i] = lines[quad + KEY_QUADS];
        with_query += matrix[i] * lines[quad];
        with_key += matrix[i] * key[i];
    }
    vec2 sums = own.decay * sum_lanes(vec4(sum4(with_query), sum4(with_key), 0, 0), LANES).xy;
    float value = lines[index * LINE + 2 * KEY_QUADS + THREAD / LANES / 4][THREAD / LANES % 4];
    float update = own.beta * (value - own.key_factor * sums.y) * own.key_factor;
    UNROLLED(i, OWN) matrix[i] = own.decay * matrix[i] + update * key[i];
    return own.query_factor * (sums.x + own.query_dot_key * update);
}

float norm_factor(float y) {
    float squares = 0.0;
    if (THREAD % LANES == 0) outputs[THREAD / LANES / 4][THREAD / LANES % 4] = y * y;
    barrier();
    UNROLLED(i, COLUMNS / 4 / LANES) squares += sum4(outputs[i * LANES + THREAD % LANES]);
    return inverse_rms(sum_lanes(squares, LANES) / VALUE_SIZE, push.eps);
}

void main() {
    head = gl_WorkGroupID.x / (VALUE_SIZE / COLUMNS);
    first_column = gl_WorkGroupID.x % (VALUE_SIZE / COLUMNS) * COLUMNS;
    uint row = TAPS > 0 ? gl_WorkGroupID.y : 0;
    if (TAPS == 0) for (uint i = 0; i < gl_WorkGroupID.y && row < step.count; ++i) row += run_from(row).rows;
    if (row >= step.count) return;
    Run run = run_from(row);
    if (TAPS > 0) run.rows = 1;
    UNROLLED(i, OWN) matrix[i] = vec4(0);
    if (run.position > 0) UNROLLED(i, OWN) matrix[i] = state.data[matrix_at(run.source, i)];
    uint column = THREAD / LANES;
    vec4 rates = state.data[push.rates_at / 4 + head / 2];
    float gain = TAPS > 0 ? state.data[push.gains_at / 4 + column / 4][column % 4] : 0.0;
    float gate = TAPS > 0 ? gates.data[(row * VALUE_HEADS + head) * VALUE_SIZE + column] : 0.0;

    for (uint done = 0; done < run.rows; done += CHUNK) {
        uint rows = min(run.rows - done, CHUNK), own_row = min(column, rows - 1);
        uint scalars_at = (row + done + own_row) * SCALAR_STRIDE + head;
        float a = alphas.data[scalars_at], b = betas.data[scalars_at];
        if (done > 0) barrier();
        UNROLLED(pass, CEIL_DIV(CHUNK * LINE, THREADS)) {
            uint i = pass * THREADS + THREAD;
            if (i < rows * LINE) {
                vec4 x = source.data[(row + done + i / LINE) * SOURCE_QUADS + source_quad(i % LINE)];
                lines[i] = TAPS > 0 ? convolve(run, i, x) : x;
            }
        }
        find_scalars(own_row, a, b, rates);
        for (uint index = 0; index < rows; ++index) {
            uint at = ((row + done + index) * VALUE_HEADS + head) * VALUE_SIZE + first_column + column;
            float y = advance(index);
            if (TAPS > 0) y *= norm_factor(y) * gain * activate(gate);
            if (THREAD % LANES == 0) result.data[at] = y;
            if (done + index + 1 == run.snapshot_rows) store_matrix(run.snapshot);
        }
    }
    store_matrix(run.target);
}
