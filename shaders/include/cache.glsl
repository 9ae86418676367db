// The paged KV cache, as attention reads it. A binding has SHARD_HEADS of the heads. It holds their
// keys, then their values, each as [pages, heads, PAGE positions, HEAD_SIZE halves]. With BYTES the
// elements are int8, and after the values comes the largest magnitude of each key and value.

uint page_of(uint sequence, uint position) { return pages.data[sequence * PAGES_PER_SEQUENCE + position / PAGE]; }

uint keys_in(uint page, uint position, uint query_head) {
    uint head = (query_head - first_query_head()) / (QUERY_HEADS / KV_HEADS);
    return ((page * SHARD_HEADS + head) * PAGE + position % PAGE) * HEAD_VECTORS;
}

uint keys_at(uint sequence, uint position, uint query_head) {
    return keys_in(page_of(sequence, position), position, query_head);
}

#define KEYS_TO_VALUES (push.values_at / 4)

uint oldest_seen(uint position) { return WINDOW == 0 ? 0 : position - min(position, WINDOW - 1); }

// Which of the four positions from `first` a row at `position` attends to.
bvec4 sees(uint position, uint first) {
    uvec4 others = first + uvec4(0, 1, 2, 3);
    // The difference of a later position wraps round, and fails too.
    return WINDOW == 0 ? lessThanEqual(others, uvec4(position)) : lessThan(position - others, uvec4(WINDOW));
}

// Stored heads have elements i and i + HEAD_SIZE / 2 side by side.
uint natural_order(uint element) { return element / 2 + element % 2 * (HEAD_SIZE / 2); }
