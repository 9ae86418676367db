// Finds two accesses to one word, of which one writes, that no barrier puts in order.
//
// Workgroups run one after another, and so do a workgroup's subgroups from one barrier to the next.
// So the time of an earlier access tells who made it, and which barriers have been passed since.
// The lanes of a subgroup are not taken to run in step: Vulkan does not promise that they do.

struct Access {
    Word time;  // 0 if there has been none
    Word thread;
};
constexpr Word SEVERAL = 1u << 31;  // in `thread`: more than one lane of that thread's subgroup

struct History { Access read, write, atomic; };  // of one word

enum Use { READ, WRITE, ATOMIC };
// What a barrier may order. Every barrier orders reads before later writes, since nothing has to
// become visible for that. Writes need a barrier that names their kind of memory.
enum Space { SHARED, BUFFER, READS };

struct Clock {
    Word now = 1, wave = 1, workgroup = 1;  // the last two are when the running ones began
    Word barrier[3] = {};                   // for each space
    Word subgroup_barrier[3] = {};          // of the running subgroup
    Word lanes = 1;

    // Who made the earlier access, if it is not ordered before one that `thread` makes now.
    const char* rival(Access earlier, Use use, Word thread, Space space) const {
        if (earlier.time < wave) return nullptr;
        if (earlier.time < workgroup) return space == BUFFER ? "another workgroup" : nullptr;
        if (use == READ) space = READS;
        if (earlier.time < barrier[space]) return nullptr;
        if (earlier.thread == thread && !(thread & SEVERAL)) return nullptr;
        if ((earlier.thread & ~SEVERAL) / lanes != (thread & ~SEVERAL) / lanes) return "another subgroup";
        return earlier.time < subgroup_barrier[space] ? nullptr : "another lane";
    }

    // Of accesses that may overlap, such as reads, this keeps the one that is ordered last.
    void note(Access& kept, Use use, Word thread, Space space) const {
        if (!rival(kept, use, thread, space)) kept = {now, thread};
        else if (kept.time == now) kept.thread |= SEVERAL;
    }
};
