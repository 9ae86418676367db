// How a kernel's threads meet. threads.cpp runs them as fibers, on one real thread.
#pragma once

struct Index {
    unsigned x, y, z;
};

struct Copy {
    void* to;
    const void* from;  // or null, for zeros
    int group;
};

struct Copies {
    Copy pending[256];
    int count, committed;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* shared_memory;
extern Copies* own_copies;
extern bool has_waited;

void meet_block();
// Each lane of a warp offers up to 64 bytes, and gets all 32 offers, 64 bytes apart.
const unsigned char* meet_warp(const void* offer, int size);
}
