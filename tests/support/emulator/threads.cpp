// Runs a grid one block at a time. A warp runs until its next block barrier before another starts,
// so a missing barrier shows.
#include "threads.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

Index threadIdx, blockIdx, blockDim, gridDim;
unsigned char* shared_memory;
Copies* own_copies;
bool has_waited;

namespace {

constexpr int STACK_BYTES = 256 << 10;
enum State { READY, AT_WARP, AT_BLOCK, DONE };

struct Fiber {
    jmp_buf place;
    bool made;
    State state;
    int meetings;
    Copies copies;
};

Fiber fibers[1024], *running;
jmp_buf scheduler;
alignas(16) unsigned char offers[2][32][64];  // two, as a lane may offer again before all have read
void (*entry)(void**);
void** arguments;

void pause(State state) {
    running->state = state;
    if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

void serve() {
    for (;;) {
        entry(arguments);
        pause(DONE);
    }
}

void resume(unsigned thread) {
    running = &fibers[thread];
    threadIdx = {thread, 0, 0};
    own_copies = &running->copies;
    if (_setjmp(scheduler)) return;
    if (running->made) _longjmp(running->place, 1);
    running->made = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, serve, 0);
    setcontext(&context);
}

// False if its lanes have parted ways where all must meet.
bool run_warp(unsigned first) {
    for (;;) {
        int meeting = 0;
        for (unsigned thread = first; thread < first + 32; ++thread) {
            if (fibers[thread].state != DONE) resume(thread);
            meeting += fibers[thread].state == AT_WARP;
        }
        if (meeting < 32) return meeting == 0;
    }
}

bool run_block() {
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
        Fiber& fiber = fibers[thread];
        fiber.state = READY;
        fiber.meetings = fiber.copies.count = fiber.copies.committed = 0;
    }
    for (bool waiting = true; waiting;) {
        waiting = false;
        for (unsigned first = 0; first < blockDim.x; first += 32)
            if (!run_warp(first)) return false;
        for (unsigned thread = 0; thread < blockDim.x; ++thread) waiting |= fibers[thread].state == AT_BLOCK;
    }
    return true;
}

}  // namespace

void meet_block() { pause(AT_BLOCK); }

const unsigned char* meet_warp(const void* offer, int size) {
    int turn = running->meetings++ % 2;
    memcpy(offers[turn][threadIdx.x % 32], offer, size);
    pause(AT_WARP);
    return offers[turn][0];
}

// Gives 0, or a key of FAULTS in __init__.py.
extern "C" int run_grid(void (*kernel)(void**), void** parameters, const Index* grid, unsigned threads,
                        int shared_bytes) {
    alignas(1024) static unsigned char shared[256 << 10];
    constexpr int GUARD = 1024;
    entry = kernel, arguments = parameters, shared_memory = shared;
    gridDim = *grid, blockDim = {threads, 1, 1}, has_waited = false;
    for (unsigned i = 0; i < grid->x * grid->y * grid->z; ++i) {
        blockIdx = {i % grid->x, i / grid->x % grid->y, i / grid->x / grid->y};
        memset(shared, 0xff, shared_bytes + GUARD);  // NaN, in every float type
        if (!run_block()) return 1;
        for (int at = 0; at < GUARD; ++at)
            if (shared[shared_bytes + at] != 0xff) return 2;
    }
    return has_waited ? 0 : 3;
}
