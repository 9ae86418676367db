#version 450
// The bookkeeping of a cycle of speculation, so that the same cycle can run again unaided. One thread
// does it all. Drafts are read from the history, where the embedding has put each token that it took.
#include "common.glsl"

const uint GATHER = 0, ACCEPT = 1, ADVANCE = 2;
layout(constant_id = 2) const uint STAGE = 0;

const uint RING = 4;  // as in sample.comp
const uint STOPS = 8, RESULT_WORDS = 17, CYCLES_IN_FLIGHT = 2;

struct Plan {  // as in runs.glsl
    uint start, end, source, target, spare, snapshot, snapshot_at, unused;
};

layout(binding = 0) buffer STEP_BLOCK;
// To the drafter's kernels this is a step of one row. The answer ends at the length `end`, or with a stop.
layout(binding = 1) buffer Cycle { uint count, number, end, unused; Row row; uint stops[STOPS]; } cycle;
layout(binding = 2) readonly buffer Drawn { uint data[]; } drawn;
layout(binding = 3) writeonly buffer Results { uint data[]; } results;  // a count, and then the tokens
layout(binding = 4) buffer Plans { Plan of[]; } plans;
layout(binding = 5) readonly buffer History { uint data[]; } history;
layout(binding = 6) readonly buffer Pages { uint data[]; } pages;

layout(push_constant) uniform Push {
    uint rows;
    uint pages_per_sequence;
} push;

// The drafter's row holds the last draft, which no embedding has taken yet.
void gather() {
    Row last = cycle.row;
    step.count = push.rows;
    step.row[push.rows - 1] = last;
    for (uint i = 0; i + 1 < push.rows; ++i) {
        uint position = last.position + 1 - push.rows + i;
        uint slot = pages.data[last.sequence * push.pages_per_sequence + position / PAGE] * PAGE + position % PAGE;
        step.row[i] = Row(history.data[slot], last.sequence, position, slot);
    }
}

// The sampler has moved each row on, to the slot of the draft that guessed its token.
void accept() {
    uint live = step.count, at = cycle.number % CYCLES_IN_FLIGHT * RESULT_WORDS, taken = 0;
    for (bool goes_on = true; goes_on;) {
        Row own = step.row[taken];
        uint token = drawn.data[taken * RING + (own.position - 1) % RING];
        cycle.row = own;
        step.row[taken].position = own.position - 1;  // for the replay, which reads no token and no slot
        results.data[at + ++taken] = token;
        goes_on = taken < live && own.position + 1 < cycle.end && token == history.data[own.slot];
        UNROLLED(i, STOPS) goes_on = goes_on && token != cycle.stops[i];
    }
    results.data[at] = taken;
    step.count = taken < live ? taken : 0;  // if every row counts, the state is right already
    cycle.number += 1;
}

void advance() {
    Row own = cycle.row;
    Plan old = plans.of[own.sequence];
    plans.of[own.sequence] = Plan(own.position, own.position + push.rows, old.target, old.spare, old.target, 0, 0, 0);
}

void main() {
    if (THREAD != 0) return;
    if (STAGE == GATHER) gather();
    if (STAGE == ACCEPT) accept();
    if (STAGE == ADVANCE) advance();
}
