// Runs the code that compiler.py makes. A register has a word for each lane of a subgroup.
//
// Lanes that branch apart wait at their targets, and those at the lowest address run first. glslang
// puts a merge block after all that leads to it, so they meet again there.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "arithmetic.h"
#include "races.h"

#define OTHERS(X) \
    X(Move) X(Poison) X(Index) X(Gather) X(Scatter) X(Load) X(Store) X(Atomic) \
    X(Jump) X(Branch) X(Call) X(Return) X(Barrier) X(Fence) \
    X(First) X(Shuffle) X(Reduce) X(MatrixLoad) X(MatrixStore) X(MatrixMulAdd)
#define ENUMERATE(name, ...) name,
#define SPELL(name, ...) #name " "
enum Operation { ARITHMETIC(ENUMERATE) OTHERS(ENUMERATE) };

using Mask = unsigned __int128;
constexpr Word MAX_LANES = 128, MAX_WAITING = 256;
constexpr Word WORKGROUP_SCOPE = 2, SEMANTICS[] = {0x100, 0x40};  // for each space
constexpr Word MAX_BRANCHES = 1 << 24;  // of a subgroup, before it counts as hung

// These two are as machine.py has them.
struct Memory {
    Word* words;
    History* history;  // null if nothing in the wave writes here
    const char* name;
    Word size, space;
};
struct Dispatch {
    const Word *code, *constants;  // the constants are pairs of register and value
    Memory* memories;
    Word constant_count, memory_count, registers, threads, lanes, grid[3];
    Word fault_at;
    char fault[256];
};
// The registers that compiler.py sets aside.
enum BuiltIn { ZERO, THREAD, SUBGROUP, LANE, GROUP, GLOBAL = GROUP + 3, GROUPS, SUBGROUPS = GROUPS + 3, LANES };

static Clock times;
static Dispatch* job;

template <class... Details>
[[noreturn]] static void fail(const char* format, Details... details) {
    snprintf(job->fault, sizeof job->fault, format, details...);
    throw job;
}

extern "C" const char* operations() { return ARITHMETIC(SPELL) OTHERS(SPELL); }

extern "C" Word evaluate(Word operation, Word a, Word b, Word c, Word d) {
    switch (operation) {
#define ONE(name, result) case name: return result;
        ARITHMETIC(ONE)
    }
    return POISON;
}

extern "C" void begin_wave() { times.wave = ++times.now; }

// Several threads may write the same value to a word, as their order makes no difference.
static Word& access(const Memory& memory, uint64_t at, Word thread, Use use, Word written = 0) {
    const char* verbs[] = {"reads", "writes", "updates"};
    if (at >= memory.size)
        fail("out of bounds: %s word %lu of `%s`, which has %u", verbs[use], at, memory.name, memory.size);
    if (!memory.history) return memory.words[at];
    History& history = memory.history[at];
    Space space = Space(memory.space);
    Access* earlier[] = {&history.read, &history.write, &history.atomic};
    bool changes = use != WRITE || written != memory.words[at];
    for (Use other : (Use[]){READ, WRITE, ATOMIC}) {
        if (other == use && (use != WRITE || !changes)) continue;
        if (const char* rival = times.rival(*earlier[other], other, thread, space))
            fail("race: %s word %lu of `%s`, which %s %s", verbs[use], at, memory.name, rival, verbs[other]);
    }
    times.note(*earlier[use], use, thread, space);
    return memory.words[at];
}

// A cooperative matrix is spread over the lanes: its elements go row by row, a register at a time.
struct MatrixPlace { Word matrix, memory, offset, fixed_offset, stride, unit, rows, columns, by_columns, bytes; };

struct Subgroup {
    struct Path { Word at; Mask mask; };  // lanes that wait at an address

    Word* file;
    Word first_thread, at, branches, subgroup_barrier[3];
    bool has_fenced[2];
    Mask all, mask;
    Word on[MAX_LANES];  // the mask, as a word for each lane
    // A call pushes its return address. The paths above the last such are those of the callee.
    Path stack[MAX_WAITING];
    Word depth;
    bool is_return[MAX_WAITING];

#define EACH_LANE for (Word lane = 0, lanes = job->lanes; lane < lanes; ++lane)
#define EACH_LIVE_LANE EACH_LANE if (on[lane])
    Word* reg(Word index) { return file + size_t(index) * job->lanes; }

    void activate(Mask lanes_) {
        if (lanes_ != mask) EACH_LANE on[lane] = -Word(lanes_ >> lane & 1);
        mask = lanes_;
    }

    Word first_lane() { return uint64_t(mask) ? __builtin_ctzll(mask) : 64 + __builtin_ctzll(mask >> 64); }

    bool is_uniform(const Word* values) {
        Word first = values[first_lane()], differences = 0;
        EACH_LANE differences |= (values[lane] ^ first) & on[lane];
        return !differences;
    }

    void move(Word to, Word from, Word count) {
        if (mask == all) return (void)memmove(reg(to), reg(from), 4 * count * job->lanes);
        for (Word i = 0; i < count; ++i) {
            Word *result = reg(to + i), *source = reg(from + i);
            EACH_LANE result[lane] ^= (result[lane] ^ source[lane]) & on[lane];
        }
    }

    void push(Path path, bool returns) {
        if (depth == MAX_WAITING) fail("%s", "more branches are open than the interpreter has room for");
        is_return[depth] = returns;
        stack[depth++] = path;
    }

    void wait_at(Word target, Mask lanes) {
        for (Word i = depth; i-- && !is_return[i];)
            if (stack[i].at == target) return (void)(stack[i].mask |= lanes);
        if (lanes) push({target, lanes}, false);
    }

    // Goes on with the path at the lowest address, or else with the caller.
    void resume() {
        if (++branches > MAX_BRANCHES) fail("%s", "a loop does not end");
        Word best = --depth;
        for (Word i = depth; !is_return[i]; --i)
            if (stack[i].at < stack[best].at) best = i;
        at = stack[best].at;
        activate(stack[best].mask);
        stack[best] = stack[depth];
    }

    void branch(const Word* condition, Word yes, Word no) {
        Mask taken = condition[first_lane()] ? mask : 0;
        if (!is_uniform(condition)) {
            taken = 0;
            EACH_LIVE_LANE taken |= Mask(condition[lane] != 0) << lane;
        }
        wait_at(yes, taken);
        wait_at(no, mask & ~taken);
        resume();
    }

    void reduce(Word* result, const Word* values, Word operation, Word cluster) {
        if (cluster > job->lanes) fail("a cluster of %u is larger than the subgroup", cluster);
        for (Word start = 0; start < job->lanes; start += cluster) {
            Word total = 0, count = 0;
            for (Word lane = start; lane < start + cluster; ++lane)
                if (on[lane]) total = count++ ? evaluate(operation, total, values[lane], 0, 0) : values[lane];
            for (Word lane = start; lane < start + cluster; ++lane)
                if (on[lane]) result[lane] = total;
        }
    }

    void require_all_lanes(const char* what) {
        if (mask != all) fail("only part of a subgroup reaches %s", what);
    }

    void transfer_matrix(const MatrixPlace& place, Use use) {
        require_all_lanes("a matrix operation");
        if (!is_uniform(reg(place.offset)) || !is_uniform(reg(place.stride)))
            fail("%s", "the lanes of a subgroup disagree on a matrix's address");
        uint64_t start = 4 * (uint64_t(*reg(place.offset)) + place.fixed_offset);
        uint64_t stride = 4 * uint64_t(*reg(place.stride)) * place.unit;
        Word line = place.bytes * (place.by_columns ? place.rows : place.columns);
        Word alignment = line < 16 ? line : 16;
        if (start % alignment || stride % alignment) fail("a matrix is not aligned to %u bytes", alignment);
        Word* elements = reg(place.matrix);
        for (Word i = 0; i < place.rows * place.columns; ++i) {
            Word row = i / place.columns, column = i % place.columns;
            uint64_t byte = start + (place.by_columns ? column * stride + row * place.bytes : row * stride + column * place.bytes);
            Word& word = access(job->memories[place.memory], byte / 4, first_thread | SEVERAL, use, elements[i]);
            Word part = word >> byte % 4 * 8;
            if (use == WRITE) word = elements[i];
            else elements[i] = place.bytes == 1 ? int8_t(part) : place.bytes == 2 ? bits(from_half(part)) : part;
        }
    }

    template <class Number>
    void multiply_matrices(const Word* operands) {
        require_all_lanes("a matrix operation");
        auto [result, a, b, c] = (Number*[]){
            (Number*)reg(operands[0]), (Number*)reg(operands[1]), (Number*)reg(operands[2]), (Number*)reg(operands[3])};
        Word rows = operands[4], columns = operands[5], inner = operands[6];
        memmove(result, c, 4 * rows * columns);
        for (Word m = 0; m < rows; ++m)
            for (Word k = 0; k < inner; ++k)
                for (Word n = 0; n < columns; ++n) result[m * columns + n] += a[m * inner + k] * b[k * columns + n];
    }

    void fence(Word semantics) {
        for (Space space : (Space[]){SHARED, BUFFER}) has_fenced[space] |= (semantics & SEMANTICS[space]) != 0;
    }

    // Runs to the next barrier of the workgroup, or to the end. Returns whether it was a barrier.
    bool run() {
        ++times.now;
        memcpy(times.subgroup_barrier, subgroup_barrier, sizeof subgroup_barrier);
        while (depth) {
            const Word *instruction = job->code + (job->fault_at = at), *x = instruction + 2;
            at += instruction[1];
            switch (instruction[0]) {
#define ON_EACH_LANE(name, value) \
    case name: { \
        Word* __restrict result = reg(x[0]); \
        const Word *as = reg(x[1]), *bs = reg(x[2]), *cs = reg(x[3]), *ds = reg(x[4]), *live = on; \
        _Pragma("GCC ivdep") EACH_LANE { \
            Word a = as[lane], b = bs[lane], c = cs[lane], d = ds[lane]; \
            result[lane] ^= (result[lane] ^ Word(value)) & live[lane]; \
        } \
        break; \
    }
                ARITHMETIC(ON_EACH_LANE)
            case Move: move(x[0], x[1], x[2]); break;
            case Poison:
                for (Word *word = reg(x[0]), *end = reg(x[0] + x[1]); word < end; ++word) *word = POISON;
                break;
            case Index: {  // result, offset so far, index, stride, length
                Word *result = reg(x[0]), *before = reg(x[1]), *index = reg(x[2]);
                EACH_LIVE_LANE {
                    if (index[lane] >= x[4]) fail("out of bounds: index %u of %u", index[lane], x[4]);
                    result[lane] = before[lane] + index[lane] * x[3];
                }
                break;
            }
            case Gather:
            case Scatter: {  // value, variable, count, offset
                Word* offsets = reg(x[3]);
                bool gathers = instruction[0] == Gather;
                if (is_uniform(offsets)) {
                    Word part = x[1] + offsets[first_lane()];
                    move(gathers ? x[0] : part, gathers ? part : x[0], x[2]);
                } else EACH_LIVE_LANE for (Word i = 0; i < x[2]; ++i) {
                    Word &value = reg(x[0] + i)[lane], &part = reg(x[1] + offsets[lane] + i)[lane];
                    (gathers ? value : part) = gathers ? part : value;
                }
                break;
            }
            case Load:
            case Store:
            case Atomic: {  // value, fixed offset, count, offset, memory; then operation and operand
                const Memory& memory = job->memories[x[4]];
                Word* offsets = reg(x[3]);
                EACH_LIVE_LANE for (Word i = 0; i < x[2]; ++i) {
                    Word &value = reg(x[0] + i)[lane], thread = first_thread + lane;
                    uint64_t place = uint64_t(offsets[lane]) + x[1] + i;
                    if (instruction[0] == Load) value = access(memory, place, thread, READ);
                    else if (instruction[0] == Store) access(memory, place, thread, WRITE, value) = value;
                    else {
                        Word& word = access(memory, place, thread, ATOMIC);
                        word = evaluate(x[5], value = word, reg(x[6])[lane], 0, 0);
                    }
                }
                break;
            }
            case Jump: wait_at(x[0], mask), resume(); break;
            case Branch: branch(reg(x[2]), x[0], x[1]); break;
            case Call: push({at, mask}, true), at = x[0]; break;
            case Return: resume(); break;
            case Fence: fence(x[0]); break;
            case Barrier:  // semantics, scope
                require_all_lanes("a barrier");
                fence(x[0]);
                if (x[1] == WORKGROUP_SCOPE) return true;
                times.subgroup_barrier[READS] = subgroup_barrier[READS] = ++times.now;
                for (Space space : (Space[]){SHARED, BUFFER})
                    if (has_fenced[space]) times.subgroup_barrier[space] = subgroup_barrier[space] = times.now;
                has_fenced[SHARED] = has_fenced[BUFFER] = false;
                break;
            case First: EACH_LIVE_LANE reg(x[0])[lane] = first_lane(); break;
            case Shuffle:  // result, value, source lane
                EACH_LIVE_LANE {
                    Word source = reg(x[2])[lane];
                    if (source >= lanes || !on[source]) fail("a shuffle reads lane %u, which is not running", source);
                    reg(x[0])[lane] = reg(x[1])[source];
                }
                break;
            case Reduce: reduce(reg(x[0]), reg(x[1]), x[2], x[3]); break;
            case MatrixLoad: transfer_matrix(*(const MatrixPlace*)x, READ); break;
            case MatrixStore: transfer_matrix(*(const MatrixPlace*)x, WRITE); break;
            case MatrixMulAdd: x[7] ? multiply_matrices<float>(x) : multiply_matrices<Word>(x); break;
            }
        }
        return false;
    }

    void begin(Word index, const Word* group) {
        first_thread = index * job->lanes;
        all = mask = at = branches = depth = 0;
        has_fenced[SHARED] = has_fenced[BUFFER] = false;
        EACH_LANE {
            Word thread = first_thread + lane;
            all |= Mask(thread < job->threads) << lane;
            reg(THREAD)[lane] = thread, reg(SUBGROUP)[lane] = index, reg(LANE)[lane] = lane;
            reg(GLOBAL)[lane] = group[0] * job->threads + thread;
            reg(SUBGROUPS)[lane] = (job->threads + lanes - 1) / lanes, reg(LANES)[lane] = lanes;
            for (Word axis = 0; axis < 3; ++axis)
                reg(GROUP + axis)[lane] = group[axis], reg(GROUPS + axis)[lane] = job->grid[axis];
        }
        activate(all);
        push({0, all}, true);
    }

    bool is_beside(const Subgroup& other) const {
        bool same = depth == other.depth && (!depth || at == other.at);
        for (Word i = 0; same && i < depth; ++i) same = stack[i].at == other.stack[i].at;
        return same;
    }
};

static void run_workgroup(Subgroup* subgroups, Word count, const Word* group) {
    times.workgroup = ++times.now;
    for (Memory* memory = job->memories; memory < job->memories + job->memory_count; ++memory)
        for (Word i = 0; memory->space == SHARED && i < memory->size; ++i) memory->words[i] = POISON;
    for (Word i = 0; i < count; ++i) subgroups[i].begin(i, group);
    for (bool is_running = true; is_running;) {
        for (Word i = 0; i < count; ++i) {
            is_running = subgroups[i].run();
            if (!subgroups[i].is_beside(subgroups[0])) fail("%s", "only part of a workgroup reaches a barrier");
        }
        times.barrier[READS] = ++times.now;
        for (Space space : (Space[]){SHARED, BUFFER}) {
            bool covered = true;
            for (Word i = 0; i < count; ++i) covered &= subgroups[i].has_fenced[space], subgroups[i].has_fenced[space] = false;
            if (covered) times.barrier[space] = times.now;
        }
    }
}

// Returns whether there was no fault. `registers` has room for every subgroup of a workgroup.
extern "C" bool dispatch(Dispatch* given, Word* registers) {
    static Subgroup subgroups[256];
    job = given, times.lanes = job->lanes;
    Word count = (job->threads + job->lanes - 1) / job->lanes, group[3];
    try {
        if (job->lanes > MAX_LANES || count > 256) fail("%s", "the interpreter has no room for this workgroup");
        for (Word i = 0; i < count; ++i) {
            subgroups[i].file = registers + size_t(i) * job->registers * job->lanes;
            for (const Word* pair = job->constants; pair < job->constants + 2 * job->constant_count; pair += 2)
                EACH_LANE subgroups[i].reg(pair[0])[lane] = pair[1];
        }
        for (group[2] = 0; group[2] < job->grid[2]; ++group[2])
            for (group[1] = 0; group[1] < job->grid[1]; ++group[1])
                for (group[0] = 0; group[0] < job->grid[0]; ++group[0]) run_workgroup(subgroups, count, group);
    } catch (Dispatch*) {
        return false;
    }
    return true;
}
