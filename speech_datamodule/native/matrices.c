/* Passes over one utterance's (rows, width) matrix. */

#include <math.h>

#include "vectors.h"

/* Columns are taken this many at a time, so that their sums fit on the stack. */
#define COLUMNS 128
/* Sums run in float for this many rows, and are then added up in double. */
#define ROWS 32

static inline void add_up(const float *in, int64_t rows, int64_t stride, const float *origin, int64_t lanes,
                          double *total, double *total_squares) {
    floats sum = {0}, squares = {0}, start = {0};
    memcpy(&start, origin, lanes * sizeof(float));
    for (int64_t row = 0; row < rows; row++) {
        floats values = {0};
        memcpy(&values, in + row * stride, lanes * sizeof(float));
        values -= start;
        sum += values;
        squares += values * values;
    }
    for (int lane = 0; lane < LANES; lane++) {
        total[lane] += sum[lane];
        total_squares[lane] += squares[lane];
    }
}

static void normalize_columns(const float *in, float *out, int64_t rows, int64_t stride, int64_t width,
                              double least_variance, double unbiased_offset) {
    /* Measured from the first frame, a small spread around a large mean keeps its digits and a constant is 0. */
    float origin[COLUMNS], mean[COLUMNS], scale[COLUMNS];
    double total[COLUMNS] = {0}, total_squares[COLUMNS] = {0};
    const int64_t whole = width / LANES * LANES;
    memcpy(origin, in, width * sizeof(float));
    for (int64_t first = 0; first < rows; first += ROWS) {
        const int64_t count = rows - first < ROWS ? rows - first : ROWS;
        const float *block = in + first * stride;
        for (int64_t at = 0; at < whole; at += LANES)
            add_up(block + at, count, stride, origin + at, LANES, total + at, total_squares + at);
        if (whole < width)
            add_up(block + whole, count, stride, origin + whole, width - whole, total + whole, total_squares + whole);
    }
    for (int64_t at = 0; at < width; at++) {
        const double average = total[at] / rows, variance = total_squares[at] / rows - average * average;
        mean[at] = average;
        const double floored = variance > least_variance ? variance : least_variance;
        scale[at] = 1 / (unbiased_offset ? sqrt(floored * rows / (rows - (rows > 1))) + unbiased_offset : sqrt(floored));
    }
    for (int64_t row = 0; row < rows; row++, in += stride, out += stride) {
        for (int64_t at = 0; at < whole; at += LANES)
            store(out + at, (load(in + at) - load(origin + at) - load(mean + at)) * load(scale + at));
        for (int64_t at = whole; at < width; at++) out[at] = (in[at] - origin[at] - mean[at]) * scale[at];
    }
}

/* To a mean of 0 and a variance of 1 in each column. `out` may be `in`.
   With an `unbiased_offset`, the divisor is the unbiased standard deviation plus that. */
void normalize(const float *in, float *out, int64_t rows, int64_t width, double least_variance, double unbiased_offset) {
    for (int64_t first = 0; first < width; first += COLUMNS)
        normalize_columns(in + first, out + first, rows, width, width - first < COLUMNS ? width - first : COLUMNS,
                          least_variance, unbiased_offset);
}

void fill_columns(float *values, int64_t rows, int64_t width, int64_t start, int64_t stop, double value) {
    const floats filled = (floats){0} + (float)value;
    for (; rows > 0; rows--, values += width) {
        if (stop - start < LANES) {
            for (int64_t at = start; at < stop; at++) values[at] = filled[0];
        } else {
            for (int64_t at = start; at < stop - LANES; at += LANES) store(values + at, filled);
            store(values + stop - LANES, filled);
        }
    }
}

int all_finite(const int32_t *float_bits, int64_t count) {
    int32_t largest = 0;
    for (int64_t at = 0; at < count; at++) {
        const int32_t magnitude = float_bits[at] & 0x7fffffff;
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest < 0x7f800000;
}
