// The bookkeeping of a cycle of speculation, so that the same cycle can run again unaided. One thread
// does it all. Drafts are read from the history, where the embedding has put each token that it took.
#include "runs.cuh"

constexpr int GATHER = 0, ACCEPT = 1, ADVANCE = 2;
constexpr int RING = 4;  // as in sample.cu
constexpr int STOPS = 8, RESULT_WORDS = 17, CYCLES_IN_FLIGHT = 2;

// To the drafter's kernels this is a step of one row. The answer ends at the length `end`, or with a stop.
struct Cycle {
    int count, number, end;
    Row row;
    int stops[STOPS];
};

KERNEL(THREADS) draft_cycle(Step* step, Cycle* cycle, const int* drawn, int* results, Plan* plans,
                            const int* history, const int* pages, int rows, int pages_per_sequence) {
    wait_for_inputs();
    if (THREAD != 0) return;
    Row last = cycle->row;
    if (STAGE == GATHER) {  // The drafter's row holds the last draft, which no embedding has taken yet.
        step->count = rows;
        step->rows[rows - 1] = last;
        for (int i = 0; i + 1 < rows; ++i) {
            int position = last.position + 1 - rows + i;
            int slot = pages[last.sequence * pages_per_sequence + position / PAGE] * PAGE + position % PAGE;
            step->rows[i] = {history[slot], last.sequence, position, slot};
        }
    }
    if (STAGE == ACCEPT) {  // The sampler has moved each row on, to the slot of the draft that guessed its token.
        int live = step->count, taken = 0;
        results += cycle->number++ % CYCLES_IN_FLIGHT * RESULT_WORDS;  // a count, and then the tokens
        for (bool goes_on = true; goes_on;) {
            last = step->rows[taken];
            int token = drawn[taken * RING + (last.position - 1) % RING];
            step->rows[taken].position = last.position - 1;  // for the replay, which reads no token and no slot
            results[++taken] = token;
            goes_on = taken < live && last.position + 1 < cycle->end && token == history[last.slot];
            UNROLLED(i, STOPS) goes_on &= token != cycle->stops[i];
        }
        results[0] = taken;
        cycle->row = last;
        step->count = taken < live ? taken : 0;  // if every row counts, the state is right already
    }
    if (STAGE == ADVANCE) {
        Plan old = plans[last.sequence];
        plans[last.sequence] = {last.position, last.position + rows, old.target, old.spare, old.target};
    }
}
