// Gives the log-probabilities of each row's token and of the likeliest ones: see dispatch/scores.py.
// Each round takes the best of the chunks' bests, and puts that chunk's next best in its place.
// A summary belongs to one thread, so no other has to see it change.
#include "sampling.cuh"

constexpr int RING = 4, ALTERNATIVES = 20;

struct Record {
    float logprob;
    u32 tokens[ALTERNATIVES];
    float logprobs[ALTERNATIVES];
};

KERNEL(THREADS) score(const Step* step, const float* kept, Summary* summaries, Record* records, int vocabulary) {
    wait_for_inputs();
    int row = blockIdx.x, chunks = CEIL_DIV(vocabulary, CHUNK);
    if (row >= step->count) return;
    Row state = step->rows[row];
    Record* record = records + row * RING + state.position % RING;
    kept += (u64)row * vocabulary;
    summaries += row * chunks;
    auto best_of_chunks = [&] {
        u64 best = 0;
        for (int c = THREAD; c < chunks; c += THREADS) best = Max()(best, summaries[c].best);
        return across_threads(best, Max());
    };

    u64 best = best_of_chunks();
    bool finite = key_in(best) < INFINITE_KEY;
    float largest = float_of(key_in(best)), mass = 0;
    for (int c = THREAD; c < chunks; c += THREADS)
        mass += summaries[c].mass * expf(float_of(key_in(summaries[c].best)) - largest);
    float log_mass = logf(across_threads(mass, Sum()));
    if (THREAD == 0) record->logprob = finite ? kept[state.token] - largest - log_mass : __uint_as_float(0x7fffffffu);

    for (int i = 0; finite && i < min(ALTERNATIVES, vocabulary); ++i) {
        if (THREAD == 0) {
            record->tokens[i] = token_in(best);
            record->logprobs[i] = float_of(key_in(best)) - largest - log_mass;
        }
        int chunk = token_in(best) / CHUNK;
        u64 next = 0;
        for (int token = chunk * CHUNK + THREAD; token < min((chunk + 1) * CHUNK, vocabulary); token += THREADS) {
            u64 rank = ranked(key_of(kept[token]), token);
            if (rank < best) next = Max()(next, rank);
        }
        next = across_threads(next, Max());
        if (chunk % THREADS == THREAD) summaries[chunk].best = next;
        best = best_of_chunks();
    }
}
