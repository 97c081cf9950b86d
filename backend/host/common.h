// Small things that every file uses.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define NORETURN __attribute__((noreturn))
#define PRINTF_LIKE(n) __attribute__((format(printf, n, (n) + 1)))

static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static inline int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

// A token that is an input but no target is stored as ~id. In a window, an id with OPENS_PROMPT
// added sees nothing before it, not even the document token.
enum { OPENS_PROMPT = 1 << 30 };
static inline int token_id(int stored) { return (stored < 0 ? ~stored : stored) % OPENS_PROMPT; }

// Random bits as a pure function of a key and a counter (the SplitMix64 mixer). Any rank can draw
// any value, so nothing random depends on how the work is split.
static inline uint64_t random_bits(uint64_t key, uint64_t counter) {
    uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}
