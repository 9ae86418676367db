// How the subgroups of a prefill kernel share a tile of TOKENS by 2 * PAIRS, and its epilogue.
// The kernel defines these three. `at` counts words of shared memory.
void store_sums(uint m, uint n, uint at);
int stored_sum(uint at);
float token_factor(uint token);

// Where this subgroup's matrices lie in the tile. Odd row units are the partners of even ones.
const uint SUBGROUPS_ACROSS = PAIRS / (PAIR_UNITS * UNIT_N);
uint token_at(uint m) { return (gl_SubgroupID / SUBGROUPS_ACROSS * TOKEN_UNITS + m) * UNIT_M; }
uint row_at(uint n) { return n % 2 * PAIRS + (gl_SubgroupID % SUBGROUPS_ACROSS * PAIR_UNITS + n / 2) * UNIT_N; }

// The sums go through shared memory, so that `apply_epilogue` gets them by token and pair.
void tile_epilogue() {
    const uint each = UNIT / SUBGROUP;
    uint own = gl_SubgroupID * 2 * UNIT;
    [[dont_unroll]] for (uint unit = 0; unit < TOKEN_UNITS * PAIR_UNITS; ++unit) {
        uint top = first_token + token_at(unit / PAIR_UNITS);
        uint left = first_pair + row_at(unit % PAIR_UNITS * 2);
        EpilogueInputs operands[each];
        float factors[each];
        UNROLLED(j, each) {
            uint i = j * SUBGROUP + gl_SubgroupInvocationID, token = top + i / UNIT_N;
            operands[j] = load_epilogue_inputs(min(token, token_count - 1), left + i % UNIT_N);
            operands[j].live = token < token_count;
            factors[j] = token_factor(min(token, token_count - 1));
        }
        subgroupBarrier();
        UNROLLED(m, TOKEN_UNITS) UNROLLED(n, ROW_UNITS) if (m * PAIR_UNITS + n / 2 == unit) store_sums(m, n, own + n % 2 * UNIT);
        subgroupBarrier();
        UNROLLED(j, each) {
            uint i = j * SUBGROUP + gl_SubgroupInvocationID;
            ivec2 both = ivec2(stored_sum(own + i), stored_sum(own + UNIT + i));
            apply_epilogue(top + i / UNIT_N, left + i % UNIT_N, both, factors[j], operands[j]);
        }
    }
}
