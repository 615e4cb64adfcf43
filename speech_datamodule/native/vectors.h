/* Eight floats at a time, in the vector notation that GCC and Clang share. */
#pragma once

#include <stdint.h>
#include <string.h>

#define LANES 8

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (ints){__VA_ARGS__})
#endif

static inline floats load(const float *from) {
    floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

static inline void store(float *to, floats values) { memcpy(to, &values, sizeof values); }

static inline floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

/* Lane k of the result is the sum of the lanes of `rows[k]`. */
static inline floats totals(const floats *rows) {
    floats halves[4], quarters[2];
    for (int k = 0; k < 4; k++)
        halves[k] = PICK(rows[2 * k], rows[2 * k + 1], 0, 2, 8, 10, 4, 6, 12, 14) +
                    PICK(rows[2 * k], rows[2 * k + 1], 1, 3, 9, 11, 5, 7, 13, 15);
    for (int k = 0; k < 2; k++)
        quarters[k] = PICK(halves[2 * k], halves[2 * k + 1], 0, 2, 8, 10, 4, 6, 12, 14) +
                      PICK(halves[2 * k], halves[2 * k + 1], 1, 3, 9, 11, 5, 7, 13, 15);
    return PICK(quarters[0], quarters[1], 0, 1, 2, 3, 8, 9, 10, 11) +
           PICK(quarters[0], quarters[1], 4, 5, 6, 7, 12, 13, 14, 15);
}

/* Copies an 8 by 8 block with its rows and columns exchanged. Strides count floats. */
__attribute__((always_inline))
static inline void transpose(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
    floats pairs[LANES], quads[LANES];
    for (int row = 0; row < LANES; row += 2) {
        floats upper = load(from + row * from_stride), lower = load(from + (row + 1) * from_stride);
        pairs[row] = PICK(upper, lower, 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[row + 1] = PICK(upper, lower, 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int half = 0; half < LANES; half += 4) {
        for (int side = 0; side < 2; side++) {
            floats upper = pairs[half + side], lower = pairs[half + side + 2];
            quads[half + 2 * side] = PICK(upper, lower, 0, 1, 8, 9, 4, 5, 12, 13);
            quads[half + 2 * side + 1] = PICK(upper, lower, 2, 3, 10, 11, 6, 7, 14, 15);
        }
    }
    for (int column = 0; column < 4; column++) {
        store(to + column * to_stride, PICK(quads[column], quads[column + 4], 0, 1, 2, 3, 8, 9, 10, 11));
        store(to + (column + 4) * to_stride, PICK(quads[column], quads[column + 4], 4, 5, 6, 7, 12, 13, 14, 15));
    }
}
