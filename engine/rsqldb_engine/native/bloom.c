/* Filling the Bloom filter that state/bloom.py describes. What scanner.c says of itself holds here too. */
#include <stdint.h>

/* As `mix` in state/hashing.py. */
static inline uint64_t mix(uint64_t word) {
    word += 0x9E3779B97F4A7C15;
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
    word = (word ^ word >> 27) * 0x94D049BB133111EB;
    return word ^ word >> 31;
}

void add_to_filter(uint64_t *words, int64_t word_count, const uint64_t *hashes, int64_t count, const uint64_t *patterns) {
    for (int64_t row = 0; row < count; row++) {
        uint64_t random = mix(hashes[row]), first = (hashes[row] >> 23) * word_count >> 30;
        words[first] |= patterns[random & 4095] | patterns[random >> 12 & 4095];
        words[first ^ (random >> 48 & 63)] |= patterns[random >> 24 & 4095] | patterns[random >> 36 & 4095];
    }
}
