/* The few loops over bytes that array operations cannot make quick. They allocate nothing and keep nothing.
 *
 * Python calls them through ctypes, so they need no Python headers. Each has a slower twin in array operations, which
 * serves where there is no compiler, and which the tests hold them to. Every span lies within its buffer.
 */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "words are read with their first byte lowest"
#endif

typedef const uint8_t *Place;

#define INLINE static inline __attribute__((always_inline))
#define EACH_BYTE(byte) (0x0101010101010101ULL * (byte))

INLINE bool is_digit(uint8_t byte) { return (uint8_t)(byte - '0') < 10; }

static __attribute__((noinline)) uint64_t last_word(Place at, Place limit) {
    uint64_t word = 0;
    for (int shift = 0; at < limit; shift += 8) word |= (uint64_t)*at++ << shift;
    return word;
}

/* Eight bytes, with zeros for those past the limit. */
INLINE uint64_t word_at(Place at, Place limit) {
    uint64_t word;
    if (__builtin_expect(limit - at < 8, 0)) return last_word(at, limit);
    memcpy(&word, at, 8);
    return word;
}

INLINE uint64_t first_bytes(uint64_t word, int64_t count) {
    return word & (((uint64_t)(count < 8) << (8 * count & 63)) - 1);
}

/* Its lowest set bit lies in the first byte that is `byte`. */
INLINE uint64_t matches(uint64_t word, uint8_t byte) {
    word ^= EACH_BYTE(byte);
    return (word - EACH_BYTE(1)) & ~word & EACH_BYTE(0x80);
}

/* Its lowest set bit lies in the first byte that is no digit. */
INLINE uint64_t non_digits(uint64_t word) {
    word ^= EACH_BYTE('0');
    return (word | (word + EACH_BYTE(6))) & EACH_BYTE(0xF0);
}

/* ---- Lines ---- */

/* Writes the place after each line end from `start` to `stop`. Gives their count. */
int find_line_ends(Place data, int64_t start, int64_t stop, int64_t line_end, int64_t *ends) {
    int count = 0;
    Place at = data + start;
    while ((at = memchr(at, (int)line_end, data + stop - at))) ends[count++] = ++at - data;
    return count;
}

/* ---- JSON's grammar. Each function gives the place after what it skips, or NULL if that is not valid. ---- */

typedef struct {
    Place end;   /* Of the document. */
    Place limit; /* Of the buffer. */
} Bounds;

INLINE uint8_t peek(Place at, Bounds bounds) { return at < bounds.end ? *at : 0; }

INLINE Place skip_space(Place at, Bounds bounds) {
    while (at < bounds.end && *at <= ' ' && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) at++;
    return at;
}

/* From after the opening quote. Escapes are judged only where a string is read. */
INLINE Place skip_string(Place at, Bounds bounds) {
#ifdef __SSE2__
    for (; bounds.end - at >= 16; at += 16) {
        __m128i bytes = _mm_loadu_si128((const __m128i *)at);
        int quotes = _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')));
        if (_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\'))) & (quotes - 1)) break;
        if (quotes) return at + __builtin_ctz(quotes) + 1;
    }
#endif
    while (at < bounds.end) {
        uint64_t word = word_at(at, bounds.limit), found = matches(word, '"') | matches(word, '\\');
        int64_t left = bounds.end - at, before = found ? __builtin_ctzll(found) / 8 : 8;
        if (before >= left) return NULL;
        if (!found) at += 8;
        else if (at[before] == '"') return at + before + 1;
        else if (before + 2 >= left) return NULL;
        else at += before + 2;
    }
    return NULL;
}

INLINE Place skip_digits(Place at, Bounds bounds) {
    if (!is_digit(peek(at, bounds))) return NULL;
    uint64_t found;
    while (!(found = non_digits(word_at(at, bounds.end)))) at += 8;
    return at + __builtin_ctzll(found) / 8;
}

INLINE Place skip_word(Place at, Bounds bounds, const char *word) {
    int64_t length = (int64_t)strlen(word);
    return bounds.end - at >= length && !memcmp(at, word, length) ? at + length : NULL;
}

INLINE Place skip_number(Place at, Bounds bounds) {
    at += peek(at, bounds) == '-';
    if (peek(at, bounds) == 'I') return skip_word(at, bounds, "Infinity");
    at = peek(at, bounds) == '0' ? at + 1 : skip_digits(at, bounds);
    if (at && peek(at, bounds) == '.') at = skip_digits(at + 1, bounds);
    if (at && (peek(at, bounds) | 0x20) == 'e') {
        uint8_t sign = peek(++at, bounds);
        at = skip_digits(at + (sign == '+' || sign == '-'), bounds);
    }
    return at;
}

INLINE Place skip_colon(Place at, Bounds bounds) {
    at = skip_space(at, bounds);
    return peek(at, bounds) == ':' ? skip_space(at + 1, bounds) : NULL;
}

static Place skip_container(Place at, Bounds bounds, int64_t depth_left);

INLINE Place skip_value(Place at, Bounds bounds, int64_t depth_left) {
    uint8_t first = peek(at, bounds);
    if (first == '"') return skip_string(at + 1, bounds);
    if (is_digit(first)) return skip_number(at, bounds);
    switch (first) {
    case '{':
    case '[': return skip_container(at, bounds, depth_left);
    case 't': return skip_word(at, bounds, "true");
    case 'f': return skip_word(at, bounds, "false");
    case 'n': return skip_word(at, bounds, "null");
    case 'N': return skip_word(at, bounds, "NaN");
    default: return skip_number(at, bounds);
    }
}

static Place skip_container(Place at, Bounds bounds, int64_t depth_left) {
    uint8_t closing = *at == '{' ? '}' : ']';
    if (depth_left < 1) return NULL;
    at = skip_space(at + 1, bounds);
    if (peek(at, bounds) == closing) return at + 1;
    for (;;) {
        if (closing == '}') {
            if (peek(at, bounds) != '"' || !(at = skip_string(at + 1, bounds))) return NULL;
            if (!(at = skip_colon(at, bounds))) return NULL;
        }
        if (!(at = skip_value(at, bounds, depth_left - 1))) return NULL;
        at = skip_space(at, bounds);
        if (peek(at, bounds) != ',') return peek(at, bounds) == closing ? at + 1 : NULL;
        at = skip_space(at + 1, bounds);
    }
}

/* ---- Members of objects ---- */

/* As `Verdict` in formats/json/grammar.py. */
enum { SOUND, BLANK, UNCLOSED, TOO_DEEP, UNBALANCED, INVALID, OTHER_KIND, UNDECIDED };

/* Why a document is no sound object. */
static uint8_t fault_of(Place start, Bounds bounds, int64_t deepest) {
    bool in_string = false, escaped = false, unbalanced = false, too_deep = false;
    int64_t level = 0;
    for (Place at = start; at < bounds.end; at++) {
        if (*at == '"' && !escaped) in_string = !in_string;
        escaped = *at == '\\' && !escaped;
        if (in_string) continue;
        if (*at == '{' || *at == '[') too_deep |= ++level > deepest;
        else if (*at == '}' || *at == ']') unbalanced |= level-- < 1;
        else if (*at == ',') unbalanced |= level < 1;
    }
    if (in_string) return UNCLOSED;
    if (too_deep) return TOO_DEEP;
    if (unbalanced || level) return UNBALANCED;
    Place at = skip_value(start, bounds, deepest);
    return at && skip_space(at, bounds) == bounds.end ? OTHER_KIND : INVALID;
}

/* A name's meaning is twice the place of the wanted name that it matches, plus one if it does so exactly. */
enum { UNWANTED = -1, UNKNOWN = -2 };

/* Names as JSON spells them, each followed by one byte. The first `wanted` are the wanted names in lower case. */
typedef struct {
    Place data;
    const int64_t *offsets, *meanings;
    int64_t count, wanted;
} Spellings;

static int64_t look_up(const Spellings *known, Place name, int64_t length) {
    for (int64_t n = known->wanted; n < known->count; n++)
        if (known->offsets[n + 1] - known->offsets[n] - 1 == length &&
            !memcmp(known->data + known->offsets[n], name, length))
            return known->meanings[n];
    for (int64_t at = 0; at < length; at++)
        if (name[at] < ' ' || name[at] > '~' || name[at] == '\\') return known->wanted ? UNKNOWN : UNWANTED;
    for (int64_t n = 0; n < known->wanted; n++) {
        if (known->offsets[n + 1] - known->offsets[n] - 1 != length) continue;
        Place lowered = known->data + known->offsets[n];
        int64_t at = 0;
        while (at < length && lowered[at] == (name[at] >= 'A' && name[at] <= 'Z' ? name[at] | 0x20 : name[at])) at++;
        if (at == length) return known->meanings[n];
    }
    return UNWANTED;
}

#define RECENT_BITS 9

typedef struct {
    uint64_t head, tail;
    Place name;
    int32_t length, meaning;
} RecentName;

INLINE int64_t meaning_of(const Spellings *known, RecentName *recent, Place name, int64_t length, Place limit) {
    uint64_t head = first_bytes(word_at(name, limit), length), tail = length > 8 ? word_at(name + length - 8, limit) : 0;
    RecentName *seen = recent + ((head + tail * 31 + length) * 0x9E3779B97F4A7C15ULL >> (64 - RECENT_BITS));
    if (!seen->name || seen->head != head || seen->tail != tail || seen->length != length ||
        (length > 16 && memcmp(seen->name, name, length)))
        *seen = (RecentName){head, tail, name, (int32_t)length, (int32_t)look_up(known, name, length)};
    return seen->meaning;
}

/* Checks each document, and finds its wanted values. The results, which start as zeros, have a row for each wanted
 * name; `exact_in` is for noting the last document, from 1, that had the name exactly. */
void find_members(Place data, int64_t size, const int64_t *starts, const int64_t *ends, int64_t count, int64_t deepest,
                  Place names, const int64_t *name_offsets, const int64_t *meanings, int64_t name_count, int64_t wanted,
                  int64_t *exact_in, int64_t *value_starts, int64_t *value_ends, uint8_t *verdicts) {
    Spellings known = {names, name_offsets, meanings, name_count, wanted};
    RecentName recent[1 << RECENT_BITS] = {{0}};
    for (int64_t row = 0; row < count; row++) {
        Bounds bounds = {data + ends[row], data + size};
        Place start = ends[row] > starts[row] ? skip_space(data + starts[row], bounds) : bounds.end;
        if (start == bounds.end) {
            verdicts[row] = BLANK;
            continue;
        }
        Place at = *start == '{' && deepest > 0 ? skip_space(start + 1, bounds) : NULL;
        bool is_undecided = false, more = at && peek(at, bounds) != '}';
        while (more) {
            Place name = at + 1, name_end = peek(at, bounds) == '"' ? skip_string(name, bounds) : NULL;
            Place value = name_end ? skip_colon(name_end, bounds) : NULL;
            if (!(at = value ? skip_value(value, bounds, deepest - 1) : NULL)) break;
            int64_t meaning = meaning_of(&known, recent, name, name_end - 1 - name, bounds.limit), slot = meaning / 2;
            is_undecided |= meaning == UNKNOWN;
            if (meaning >= 0 && (meaning & 1 || exact_in[slot] != row + 1)) {
                exact_in[slot] = meaning & 1 ? row + 1 : 0;
                value_starts[slot * count + row] = value - data;
                value_ends[slot * count + row] = at - data;
            }
            at = skip_space(at, bounds);
            if ((more = peek(at, bounds) == ',')) at = skip_space(at + 1, bounds);
        }
        bool is_sound = at && peek(at, bounds) == '}' && skip_space(at + 1, bounds) == bounds.end;
        if (is_sound && !is_undecided) continue;
        verdicts[row] = is_sound ? UNDECIDED : fault_of(start, bounds, deepest);
        for (int64_t slot = 0; slot < wanted; slot++) value_starts[slot * count + row] = value_ends[slot * count + row] = 0;
    }
}

/* ---- Values in their usual spellings. A span holds one JSON value or nothing. Rarer spellings are left unread. ---- */

/* As `Reading` in formats/json/usual.py. Each reader gives those that it met, as a set of bits. */
enum { ABSENT, READ, INSTANT, UNREAD };

typedef struct {
    Place data;
    const int64_t *starts, *ends;
    int64_t count;
} Spans;

#define PREFETCHED_ROWS 16

/* False for nothing and for `null`. It takes a string's quotes off. */
INLINE bool open_value(Spans spans, int64_t row, Place *first, Place *after) {
    if (row + PREFETCHED_ROWS < spans.count) __builtin_prefetch(spans.data + spans.starts[row + PREFETCHED_ROWS]);
    Place start = spans.data + spans.starts[row], end = spans.data + spans.ends[row];
    if (end <= start || *start == 'n') return false;
    *first = start + (*start == '"');
    *after = end - (*start == '"');
    return true;
}

/* One to eight digits, joined to their neighbours in three rounds. Negative if they are not digits. */
INLINE int64_t read_digits(Place at, int64_t count, Place limit) {
    uint64_t word = word_at(at, limit);
    if (first_bytes(non_digits(word), count)) return -1;
    word = (word ^ EACH_BYTE('0')) << (64 - 8 * count);
    word = word * (10 << 8 | 1) >> 8 & 0x00FF00FF00FF00FF;
    word = word * (100 << 16 | 1) >> 16 & 0x0000FFFF0000FFFF;
    return (int64_t)(word * (10000ULL << 32 | 1) >> 32);
}

INLINE bool read_integer(Place at, Place end, Place limit, int64_t *value) {
    bool negative = at < end && *at == '-';
    int64_t number = 0;
    at += negative;
    if (at >= end || end - at > 18) return false;
    for (int64_t count = (end - at - 1) % 8 + 1; at < end; at += count, count = 8) {
        int64_t digits = read_digits(at, count, limit);
        if (digits < 0) return false;
        number = number * 100000000 + digits;
    }
    *value = negative ? -number : number;
    return true;
}

int read_integers(Place data, int64_t size, const int64_t *starts, const int64_t *ends, int64_t count, int64_t *values,
                      uint8_t *readings) {
    int met = 0;
    for (int64_t row = 0; row < count; row++) {
        Place at, end;
        values[row] = 0;
        bool present = open_value((Spans){data, starts, ends, count}, row, &at, &end);
        met |= 1 << (readings[row] = !present ? ABSENT : read_integer(at, end, data + size, values + row) ? READ : UNREAD);
    }
    return met;
}

/* Past any valid number if they are not two digits. */
INLINE int two_digits(Place at) {
    return is_digit(at[0]) && is_digit(at[1]) ? (at[0] - '0') * 10 + (at[1] - '0') : 10000;
}

static const int DAYS_BEFORE[] = {0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365};
#define DAYS_TO_1970 719162
#define YEAR_1_US (-DAYS_TO_1970 * 86400000000LL)
#define YEAR_10000_US (2932897 * 86400000000LL)

/* `2025-01-01 00:00:00`, which is there whole. */
INLINE bool read_seconds(Place at, int64_t *seconds) {
    int year = two_digits(at) * 100 + two_digits(at + 2), month = two_digits(at + 5), day = two_digits(at + 8);
    int hour = two_digits(at + 11), minute = two_digits(at + 14), second = two_digits(at + 17);
    if (at[4] != '-' || at[7] != '-' || (at[10] != ' ' && at[10] != 'T') || at[13] != ':' || at[16] != ':') return false;
    if (year <= 1000 || year >= 9999 || month < 1 || month > 12 || hour > 23 || minute > 59 || second > 59) return false;
    bool leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    if (day < 1 || day > DAYS_BEFORE[month] - DAYS_BEFORE[month - 1] + (leap && month == 2)) return false;
    int years = year - 1, leaps = years / 4 - years / 100 + years / 400 + (leap && month > 2);
    int64_t days = years * 365 + leaps + DAYS_BEFORE[month - 1] + day - 1 - DAYS_TO_1970;
    *seconds = ((days * 24 + hour) * 60 + minute) * 60 + second;
    return true;
}

INLINE uint8_t read_iso_time(Place at, Place end, int64_t *time_us) {
    int64_t seconds, fraction_us = 0;
    if (!read_seconds(at, &seconds)) return UNREAD;
    at += 19;
    if (at < end && *at == '.') {
        Place first = ++at;
        for (int weight_us = 100000; at < end && is_digit(*at); weight_us /= 10) fraction_us += (*at++ - '0') * weight_us;
        if (at == first || at - first > 9) return UNREAD;
    }
    *time_us = seconds * 1000000 + fraction_us;
    if (at == end) return READ;
    if (end - at == 1 && *at == 'Z') return INSTANT;
    if ((*at != '+' && *at != '-') || !(end - at == 5 || (end - at == 6 && at[3] == ':'))) return UNREAD;
    int hours = two_digits(at + 1), minutes = two_digits(end - 2);
    if (hours > 23 || minutes > 59) return UNREAD;
    *time_us -= (*at == '-' ? -1 : 1) * (hours * 60 + minutes) * 60000000LL;
    return INSTANT;
}

/* ISO 8601 with its seconds or, unless `unit_us` is 0, a count of such units since 1970. */
int read_timestamps(Place data, int64_t size, const int64_t *starts, const int64_t *ends, int64_t count, int64_t unit_us,
                        int64_t *values, uint8_t *readings) {
    int met = 0;
    for (int64_t row = 0; row < count; row++) {
        Place at, end;
        int64_t time_us = 0;
        uint8_t reading = UNREAD;
        if (!open_value((Spans){data, starts, ends, count}, row, &at, &end)) reading = ABSENT;
        else if (end - at >= 19) reading = read_iso_time(at, end, &time_us);
        else if (unit_us && read_integer(at, end, data + size, &time_us) && !__builtin_mul_overflow(time_us, unit_us, &time_us) &&
                 time_us >= YEAR_1_US && time_us < YEAR_10000_US)
            reading = INSTANT;
        values[row] = reading == UNREAD ? 0 : time_us;
        met |= 1 << (readings[row] = reading);
    }
    return met;
}

/* Arrow's view of a string: a short one lies in the view itself, which ends in zeros. */
typedef struct {
    int32_t length;
    uint8_t bytes[12];
} View;

/* Strings with no escape, and the text of other values. `text` has room for all the spans, and `views` starts as zeros. */
int read_strings(Place data, int64_t size, const int64_t *starts, const int64_t *ends, int64_t count, uint8_t *text,
                     int64_t *text_size, View *views, uint8_t *readings) {
    int met = 0;
    int64_t used = 0;
    for (int64_t row = 0; row < count; row++) {
        Place at, end;
        uint8_t reading = READ;
        if (!open_value((Spans){data, starts, ends, count}, row, &at, &end)) reading = ABSENT;
        else if (data[starts[row]] == '"' && memchr(at, '\\', end - at)) reading = UNREAD;
        else if ((views[row].length = (int32_t)(end - at)) <= 12) {
            uint64_t head = first_bytes(word_at(at, data + size), end - at);
            uint32_t tail = end - at > 8 ? (uint32_t)first_bytes(word_at(at + 8, data + size), end - at - 8) : 0;
            memcpy(views[row].bytes, &head, 8);
            memcpy(views[row].bytes + 8, &tail, 4);
        } else {
            int32_t offset = (int32_t)used;
            memcpy(views[row].bytes, at, 4);
            memcpy(views[row].bytes + 8, &offset, 4);
            memcpy(text + used, at, end - at);
            used += end - at;
        }
        met |= 1 << (readings[row] = reading);
    }
    *text_size = used;
    return met;
}
