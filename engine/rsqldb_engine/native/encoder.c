/* Arrow columns as lines of JSON. What scanner.c says of itself holds here too. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

/* As `Kind` in formats/json/objects.py. A SPELT value is JSON already. */
enum { SPELT, STRING, FLOAT, INTEGER, TIMESTAMP, INSTANT };

typedef struct {
    int64_t kind;
    const uint8_t *opening; /* What stands before the value: a bracket or a comma, and the name. */
    int64_t opening_size;
    const uint8_t *validity; /* NULL if no value is null. */
    int64_t first;           /* The first row's place in `validity` and `values`. */
    const int64_t *values;   /* Numbers, or offsets into `text`. */
    const uint8_t *text;
} Column;

_Static_assert(sizeof(Column) == 7 * sizeof(int64_t), "a column is seven words");

INLINE bool needs_escape(uint8_t byte) { return (byte < ' ') | (byte == '"') | (byte == '\\'); }

/* In stretches of a fixed length, which compilers turn into vector code. */
void count_escapes(const uint8_t *text, int64_t size, int64_t *count) {
    int64_t at = 0, found = 0;
    for (; size - at >= 128; at += 128) {
        uint8_t in_stretch = 0;
        for (int next = 0; next < 128; next++) in_stretch += needs_escape(text[at + next]);
        found += in_stretch;
    }
    for (; at < size; at++) found += needs_escape(text[at]);
    *count = found;
}

INLINE uint8_t *put(uint8_t *to, const void *bytes, int64_t size) {
    if (size) memcpy(to, bytes, size);
    return to + size;
}

INLINE uint8_t *put_digits(uint8_t *to, uint32_t number, int count) {
    for (int at = count - 1; at >= 0; at--, number /= 10) to[at] = '0' + number % 10;
    return to + count;
}

static uint8_t *put_escaped(uint8_t *to, const uint8_t *text, int64_t size) {
    static const char LETTERS[] = {['\b'] = 'b', ['\t'] = 't', ['\n'] = 'n', ['\f'] = 'f', ['\r'] = 'r', ['"'] = '"', ['\\'] = '\\'};
    for (const uint8_t *end = text + size; text < end; text++) {
        if (!needs_escape(*text)) {
            *to++ = *text;
        } else if (LETTERS[*text]) {
            *to++ = '\\';
            *to++ = LETTERS[*text];
        } else {
            to = put_digits(put(to, "\\u", 2), *text >> 4, 3);
            *to++ = "0123456789abcdef"[*text & 15];
        }
    }
    return to;
}

INLINE uint8_t *put_integer(uint8_t *to, int64_t value) {
    uint8_t digits[20], *first = digits + sizeof digits;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do *--first = '0' + rest % 10;
    while (rest /= 10);
    if (value < 0) *to++ = '-';
    return put(to, first, digits + sizeof digits - first);
}

/* JSON has no number for `NaN`, `inf` and `-inf`. */
INLINE uint8_t *put_float(uint8_t *to, const uint8_t *text, int64_t size) {
    if (text[size - 1] <= '9') return put(to, text, size);
    const char *word = text[size - 1] == 'N' ? "\"NaN\"" : *text == '-' ? "\"-Infinity\"" : "\"Infinity\"";
    return put(to, word, strlen(word));
}

#define DAY_US 86400000000LL
#define DAYS_TO_1970 719162
#define DAYS_TO_10000 3652059
#define DATE_SIZE 10

/* Days count from the start of the year 1. */
static void put_date(uint8_t *to, int day) {
    int year = day / 366, month = 0; /* Both from 0. */
    while ((year + 1) * 365 + (year + 1) / 4 - (year + 1) / 100 + (year + 1) / 400 <= day) year++;
    day -= year * 365 + year / 4 - year / 100 + year / 400;
    year++;
    int lengths[] = {31, 28 + (year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};
    while (day >= lengths[month]) day -= lengths[month++];
    put_digits(to, year, 4)[0] = '-';
    put_digits(to + 5, month + 1, 2)[0] = '-';
    put_digits(to + 8, day + 1, 2);
}

typedef struct {
    int day;
    uint8_t text[DATE_SIZE];
} RecentDate;

#define RECENT_DATES 64

/* NULL unless the year is from 1 to 9999. */
INLINE uint8_t *put_timestamp(uint8_t *to, int64_t time_us, RecentDate *recent) {
    if (time_us < -DAYS_TO_1970 * DAY_US || time_us >= (DAYS_TO_10000 - DAYS_TO_1970) * DAY_US) return NULL;
    uint64_t since_us = time_us + DAYS_TO_1970 * DAY_US;
    uint32_t day = since_us / DAY_US, second = since_us % DAY_US / 1000000, fraction_us = since_us % 1000000;
    RecentDate *date = recent + day % RECENT_DATES;
    if (date->day != (int)day || !date->text[0]) put_date(date->text, date->day = day);
    put(to, date->text, DATE_SIZE)[0] = ' ';
    put_digits(to + 11, second / 3600, 2)[0] = ':';
    put_digits(to + 14, second / 60 % 60, 2)[0] = ':';
    put_digits(to + 17, second % 60, 2)[0] = '.';
    return fraction_us % 1000 ? put_digits(to + 20, fraction_us, 6) : put_digits(to + 20, fraction_us / 1000, 3);
}

/* `escapes` says how many each column has, and `ends` gets the place after each line. False if a time is out of range. */
int write_objects(const Column *columns, const int64_t *escapes, int64_t width, int64_t rows, uint8_t *lines, int64_t *ends) {
    RecentDate recent[RECENT_DATES] = {{0}};
    uint8_t *to = lines;
    for (int64_t row = 0; row < rows; row++) {
        for (const Column *column = columns; column < columns + width; column++) {
            int64_t at = column->first + row, value = column->values[at];
            to = put(to, column->opening, column->opening_size);
            if (column->validity && !(column->validity[at / 8] >> at % 8 & 1)) {
                to = put(to, "null", 4);
            } else if (column->kind == INTEGER) {
                to = put_integer(to, value);
            } else if (column->kind == SPELT) {
                to = put(to, column->text + value, column->values[at + 1] - value);
            } else if (column->kind == FLOAT) {
                to = put_float(to, column->text + value, column->values[at + 1] - value);
            } else {
                *to++ = '"';
                if (column->kind != STRING) to = put_timestamp(to, value, recent);
                else if (escapes[column - columns]) to = put_escaped(to, column->text + value, column->values[at + 1] - value);
                else to = put(to, column->text + value, column->values[at + 1] - value);
                if (!to) return false;
                if (column->kind == INSTANT) *to++ = 'Z';
                *to++ = '"';
            }
        }
        to = put(to, "}\n", 2);
        ends[row] = to - lines;
    }
    return true;
}
