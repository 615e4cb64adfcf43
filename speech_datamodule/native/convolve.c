/* Convolution by overlap-add, with the signal and the response both cut into blocks of one size.
 *
 * A block is a polynomial in X. Two are multiplied modulo X^BLOCK - i, which leaves the first half of their product in
 * the real parts and the second half in the imaginary parts, so nothing is padded with zeros. A block's spectrum is its
 * values at the roots of X^BLOCK - i. They are found by an FFT down the vectors and then one across the lanes. */

#include <math.h>
#include <stdlib.h>

#include "fft.h"

#define ROW_BITS 9
#define ROWS (1 << ROW_BITS)
#define BLOCK (ROWS * LANES)

typedef struct {
    complexes rows[ROWS];
} Spectrum;

static float twiddles[4 * ROWS];
static float twists[2 * ROWS];      /* they move the FFT from the roots of 1 to those of i */
static int32_t places[ROWS];        /* where fft leaves each frequency */
static complexes lane_turns[ROWS];  /* between the two FFTs, for each 8 by 8 square with rows and lanes exchanged */

__attribute__((constructor)) static void make_tables(void) {
    make_fft_tables(ROW_BITS, twiddles, places);
    for (int row = 0; row < ROWS; row++) {
        twists[2 * row] = cos(M_PI / 2 * row / ROWS);
        twists[2 * row + 1] = sin(M_PI / 2 * row / ROWS);
        for (int lane = 0; lane < LANES; lane++) {
            const double angle = (M_PI / 2 - 2 * M_PI * places[row]) * lane / BLOCK;
            lane_turns[row / LANES * LANES + lane].re[row % LANES] = cos(angle);
            lane_turns[row / LANES * LANES + lane].im[row % LANES] = sin(angle);
        }
    }
}

static inline complexes plus(complexes a, complexes b) { return (complexes){a.re + b.re, a.im + b.im}; }

static inline complexes minus(complexes a, complexes b) { return (complexes){a.re - b.re, a.im - b.im}; }

static inline complexes times(complexes a, complexes b) {
    return (complexes){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

static inline complexes times_minus_i(complexes a) { return (complexes){a.im, -a.re}; }

/* Writes every second value of `out`. */
static inline void four_points(const complexes *values, complexes *out) {
    const complexes even_sum = plus(values[0], values[2]), even_gap = minus(values[0], values[2]);
    const complexes odd_sum = plus(values[1], values[3]), odd_gap = times_minus_i(minus(values[1], values[3]));
    out[0] = plus(even_sum, odd_sum);
    out[2] = plus(even_gap, odd_gap);
    out[4] = minus(even_sum, odd_sum);
    out[6] = minus(even_gap, odd_gap);
}

static inline void eight_points(const complexes *values, complexes *out) {
    const float eighth[] = {M_SQRT1_2, -M_SQRT1_2}, three_eighths[] = {-M_SQRT1_2, -M_SQRT1_2};
    complexes sums[4], gaps[4];
    for (int k = 0; k < 4; k++) {
        sums[k] = plus(values[k], values[k + 4]);
        gaps[k] = minus(values[k], values[k + 4]);
    }
    gaps[1] = turned(gaps[1].re, gaps[1].im, eighth);
    gaps[2] = times_minus_i(gaps[2]);
    gaps[3] = turned(gaps[3].re, gaps[3].im, three_eighths);
    four_points(sums, out);
    four_points(gaps, out + 1);
}

static inline void exchange(const complexes *from, complexes *to) {
    transpose((const float *)&from->re, 2 * LANES, (float *)&to->re, 2 * LANES);
    transpose((const float *)&from->im, 2 * LANES, (float *)&to->im, 2 * LANES);
}

/* Transforms the first block of `count` samples, which is filled up with zeros. */
static void forward(const float *samples, int64_t count, Spectrum *spectrum) {
    float padded[BLOCK];
    if (count < BLOCK) {
        memset(padded, 0, sizeof padded);
        samples = memcpy(padded, samples, count * sizeof(float));
    }
    for (int row = 0; row < ROWS; row++) {
        const floats values = load(samples + row * LANES);
        spectrum->rows[row] = (complexes){values * twists[2 * row], values * twists[2 * row + 1]};
    }
    fft(spectrum->rows, ROWS, twiddles);
    for (int row = 0; row < ROWS; row += LANES) {
        complexes square[LANES];
        exchange(spectrum->rows + row, square);
        for (int lane = 1; lane < LANES; lane++) square[lane] = times(square[lane], lane_turns[row + lane]);
        eight_points(square, spectrum->rows + row);
    }
}

/* Sums each part of the response times the block that is that many before `newest`. `history` is a ring of `parts`.
 * The sum's real and imaginary parts are exchanged, which makes the forward FFT its own inverse. */
static void multiply(const Spectrum *response, const Spectrum *history, int64_t parts, int64_t newest, int64_t blocks,
                     Spectrum *restrict sum) {
    const int64_t first = newest < blocks ? 0 : newest - blocks + 1, stop = newest < parts ? newest + 1 : parts;
    const int64_t first_slot = (newest - first) % parts;
    for (int row = 0; row < ROWS; row += 4) {
        complexes sums[4] = {0};
        for (int64_t part = first, slot = first_slot; part < stop; part++, slot = (slot ? slot : parts) - 1) {
            for (int k = 0; k < 4; k++) {
                const complexes a = response[part].rows[row + k], b = history[slot].rows[row + k];
                sums[k].im = sums[k].im + a.re * b.re - a.im * b.im;
                sums[k].re = sums[k].re + a.re * b.im + a.im * b.re;
            }
        }
        for (int k = 0; k < 4; k++) sum->rows[row + k] = sums[k];
    }
}

/* Gives a block of the result. `overlap` brings the second half of the last product, and takes that of this one. */
static void backward(const Spectrum *sum, Spectrum *restrict work, floats *restrict overlap, floats *restrict block) {
    for (int row = 0; row < ROWS; row += LANES) {
        complexes square[LANES], exchanged[LANES];
        eight_points(sum->rows + row, square);
        for (int lane = 1; lane < LANES; lane++) square[lane] = times(square[lane], lane_turns[row + lane]);
        exchange(square, exchanged);
        for (int k = 0; k < LANES; k++) work->rows[places[row + k]] = exchanged[k];
    }
    fft(work->rows, ROWS, twiddles);
    for (int row = 0; row < ROWS; row++) {
        const complexes found = work->rows[places[row]], halves = turned(found.re, found.im, twists + 2 * row);
        block[row] = (halves.im + overlap[row]) * (1.f / BLOCK);
        overlap[row] = halves.re;
    }
}

/* Writes `count` values of the convolution, from `delay` on. `length` is at least 1. Returns 0 when memory runs out. */
int convolve(const float *samples, int64_t count, const float *response, int64_t length, int64_t delay, float *out) {
    const int64_t parts = (length + BLOCK - 1) / BLOCK, blocks = (count + BLOCK - 1) / BLOCK;
    Spectrum *spectra;
    if (posix_memalign((void **)&spectra, sizeof(complexes), (2 * parts + 2) * sizeof(Spectrum))) return 0;
    Spectrum *history = spectra + parts, *sum = history + parts, *work = sum + 1;
    floats overlap[ROWS] = {0}, block[ROWS];

    for (int64_t part = 0; part < parts; part++)
        forward(response + part * BLOCK, length - part * BLOCK, spectra + part);
    for (int64_t index = 0, start = 0; start < delay + count; index++, start += BLOCK) {
        if (index < blocks) forward(samples + start, count - start, history + index % parts);
        multiply(spectra, history, parts, index, blocks, sum);
        backward(sum, work, overlap, block);
        const int64_t low = start > delay ? start : delay;
        const int64_t high = start + BLOCK < delay + count ? start + BLOCK : delay + count;
        if (low < high) memcpy(out + (low - delay), (float *)block + (low - start), (high - low) * sizeof(float));
    }
    free(spectra);
    return 1;
}
