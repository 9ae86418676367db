// Where a run of one sequence's rows finds its recurrent state, and where it leaves it.

// As the host planned the last step that it started itself, for positions from `start` to `end`.
struct Plan {
    uint start, end, source, target, spare, snapshot, snapshot_at, unused;
};

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) readonly buffer Plans { Plan of[]; } plans;

struct Run {
    uint position;  // of its first row. At 0 it starts from zeros.
    uint rows;
    uint source, target;
    uint snapshot, snapshot_rows;  // this slot gets the state after so many rows, if there are as many
};

Run run_from(uint row) {
    Row own = step.row[row];
    Plan plan = plans.of[own.sequence];
    Run run = Run(own.position, 1, plan.target, plan.target, plan.snapshot, plan.snapshot_at - own.position);
    if (own.position < plan.end) {
        // A later microbatch goes on in the slot that the one before it wrote.
        run.rows = min(step.count - row, plan.end - own.position);
        if (own.position == plan.start) run.source = plan.source;
    } else if ((own.position - plan.end) % 2 == 0) {
        // The sampler has moved the row on. Such steps write two slots in turn.
        run.target = plan.spare;
    } else {
        run.source = plan.spare;
    }
    return run;
}
