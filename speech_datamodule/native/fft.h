/* A complex FFT in which each vector lane is a transform of its own, so that it needs no shuffles. */
#pragma once

#include <math.h>

#include "vectors.h"

typedef struct {
    floats re, im;
} complexes;

static inline complexes turned(floats re, floats im, const float *twiddle) {
    return (complexes){re * twiddle[0] - im * twiddle[1], re * twiddle[1] + im * twiddle[0]};
}

/* Transforms five values, `gap` apart, and turns the j-th result by the twiddle at j times `turn`. */
static inline void five_points(complexes *values, int64_t gap, const float *twiddles, int64_t turn) {
    const float cosines[] = {0.30901699f, -0.80901699f}, sines[] = {0.95105652f, 0.58778525f};
    const complexes a = values[0], b = values[gap], c = values[2 * gap], d = values[3 * gap], e = values[4 * gap];
    const complexes outer_sum = {b.re + e.re, b.im + e.im}, outer_gap = {b.re - e.re, b.im - e.im};
    const complexes inner_sum = {c.re + d.re, c.im + d.im}, inner_gap = {c.re - d.re, c.im - d.im};
    values[0] = (complexes){a.re + outer_sum.re + inner_sum.re, a.im + outer_sum.im + inner_sum.im};
    for (int j = 1; j <= 2; j++) {
        const float outer_cosine = cosines[j - 1], inner_cosine = cosines[2 - j];
        const float outer_sine = sines[j - 1], inner_sine = j == 1 ? sines[1] : -sines[0];
        floats even_re = a.re + outer_sum.re * outer_cosine + inner_sum.re * inner_cosine;
        floats even_im = a.im + outer_sum.im * outer_cosine + inner_sum.im * inner_cosine;
        floats odd_re = outer_gap.re * outer_sine + inner_gap.re * inner_sine;
        floats odd_im = outer_gap.im * outer_sine + inner_gap.im * inner_sine;
        values[j * gap] = turned(even_re + odd_im, even_im - odd_re, twiddles + j * turn);
        values[(5 - j) * gap] = turned(even_re - odd_im, even_im + odd_re, twiddles + (5 - j) * turn);
    }
}

/* In place, by decimation in frequency: in fifths, then two halvings at a time. The result is out of order:
 * a frequency's index is its digits in those bases, reversed. `twiddles` are the cosine and sine of -pi k / size, for
 * each k below 2 size. */
static void fft(complexes *values, int64_t size, const float *twiddles) {
    int64_t span = size;
    for (; span % 5 == 0; span /= 5) {
        const int64_t fifth = span / 5, step = 4 * size / span;
        for (complexes *block = values; block < values + size; block += span)
            for (int64_t k = 0; k < fifth; k++) five_points(block + k, fifth, twiddles, k * step);
    }
    for (; span >= 4; span /= 4) {
        const int64_t quarter = span / 4, step = 4 * size / span;
        for (complexes *block = values; block < values + size; block += span) {
            for (int64_t k = 0; k < quarter; k++) {
                complexes *a = block + k, *b = a + quarter, *c = b + quarter, *d = c + quarter;
                floats sum_re = a->re + c->re, sum_im = a->im + c->im;
                floats gap_re = a->re - c->re, gap_im = a->im - c->im;
                floats odd_sum_re = b->re + d->re, odd_sum_im = b->im + d->im;
                floats odd_gap_re = b->re - d->re, odd_gap_im = b->im - d->im;
                *a = (complexes){sum_re + odd_sum_re, sum_im + odd_sum_im};
                if (k == 0) {
                    *b = (complexes){sum_re - odd_sum_re, sum_im - odd_sum_im};
                    *c = (complexes){gap_re + odd_gap_im, gap_im - odd_gap_re};
                    *d = (complexes){gap_re - odd_gap_im, gap_im + odd_gap_re};
                } else {
                    *b = turned(sum_re - odd_sum_re, sum_im - odd_sum_im, twiddles + 2 * k * step);
                    *c = turned(gap_re + odd_gap_im, gap_im - odd_gap_re, twiddles + k * step);
                    *d = turned(gap_re - odd_gap_im, gap_im + odd_gap_re, twiddles + 3 * k * step);
                }
            }
        }
    }
    for (complexes *pair = values; span == 2 && pair < values + size; pair += 2) {
        complexes first = pair[0], second = pair[1];
        pair[0] = (complexes){first.re + second.re, first.im + second.im};
        pair[1] = (complexes){first.re - second.re, first.im - second.im};
    }
}

/* For an FFT of 2^bits values: its twiddles, and where it leaves each frequency. */
static inline void make_fft_tables(int bits, float *twiddles, int32_t *places) {
    const int size = 1 << bits;
    for (int k = 0; k < 2 * size; k++) {
        twiddles[2 * k] = cos(-M_PI * k / size);
        twiddles[2 * k + 1] = sin(-M_PI * k / size);
    }
    for (int k = 0; k < size; k++) {
        places[k] = 0;
        for (int bit = 0; bit < bits; bit++) places[k] |= (k >> bit & 1) << (bits - 1 - bit);
    }
}
