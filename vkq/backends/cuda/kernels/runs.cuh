// Where a run of one sequence's rows finds its recurrent state, and where it leaves it.
// Only an op's own kernel writes its state, so that may be read before `wait_for_inputs`.
#pragma once
#include "common.cuh"

// As the host planned the last step that it started itself, for positions from `start` to `end`.
struct alignas(16) Plan {
    int start, end, source, target, spare, snapshot, snapshot_at, unused;
};

struct Run {
    int position;  // of its first row. At 0 it starts from zeros.
    int rows;
    int source, target;
    int snapshot, snapshot_rows;  // this slot gets the state after so many rows, if there are as many
};

INLINE Run run_from(const Step* step, const Plan* plans, int row) {
    Row own = step->rows[row];
    Plan plan = plans[own.sequence];
    Run run = {own.position, 1, plan.source, plan.target, plan.snapshot, plan.snapshot_at - own.position};
    if (own.position < plan.end) {
        run.rows = min(step->count - row, plan.end - own.position);
        if (own.position != plan.start) run.source = plan.target;  // a draft goes on from the one before
    } else {  // The sampler has moved the row on. Such steps write two slots in turn.
        bool odd = (own.position - plan.end) % 2;
        run.source = odd ? plan.spare : plan.target, run.target = odd ? plan.target : plan.spare;
    }
    return run;
}
