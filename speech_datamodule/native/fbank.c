/* A log mel filterbank. Each vector lane works on a frame of its own, so the FFT needs no shuffles. */

#include <stdlib.h>

#include "vectors.h"

/* features/fbank_native.py fills this in, and lists the same fields in the same order. */
typedef struct {
    int64_t window_size, shift, fft_size, filter_count, removes_mean;
    double kept;                  /* 1 minus the pre-emphasis coefficient */
    double offset, floor;         /* a filter gives log(max(energy + offset, floor)) */
    const float *window;          /* for 16-bit samples, and halved, which undoes the doubling in power_spectrum */
    const float *twiddles;        /* the cosine and sine of -2 pi k / fft_size, for each k */
    const int32_t *places;        /* where fft leaves each frequency below fft_size / 2 */
    const int32_t *filter_spans;  /* each filter's first bin and number of bins */
    const float *filter_weights;  /* those bins' weights, end to end */
} Filterbank;

typedef struct {
    floats re, im;
} complexes;

static inline complexes turned(floats re, floats im, const float *twiddle) {
    return (complexes){re * twiddle[0] - im * twiddle[1], re * twiddle[1] + im * twiddle[0]};
}

static float mean_of(const float *samples, int64_t count) {
    floats even = {0}, odd = {0};
    int64_t n = 0;
    for (; n + 2 * LANES <= count; n += 2 * LANES) {
        even += load(samples + n);
        odd += load(samples + n + LANES);
    }
    even += odd;
    float sum = ((even[0] + even[4]) + (even[1] + even[5])) + ((even[2] + even[6]) + (even[3] + even[7]));
    for (; n < count; n++) sum += samples[n];
    return sum / count;
}

/* Pre-emphasis is written as a difference plus a remainder, which leaves exactly zero of a constant. */
static void shape_frame(const Filterbank *bank, const float *restrict samples, float *restrict frame) {
    const float *restrict window = bank->window;
    const int64_t size = bank->window_size;
    const float kept = bank->kept, mean = bank->removes_mean ? mean_of(samples, size) : 0;
    for (int64_t n = 0; n < size; n++)
        frame[n] = (samples[n] - samples[n - 1] + kept * (samples[n - 1] - mean)) * window[n];
    frame[0] = kept * (samples[0] - mean) * window[0];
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

/* In place, by decimation in frequency: in fifths, then two halvings at a time. `places` gives the result's order. */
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

/* The real frame was transformed as half as many complex numbers. This separates its even and odd samples again. */
static void power_spectrum(const Filterbank *bank, const complexes *values, floats *restrict power) {
    const int64_t size = bank->fft_size / 2;
    for (int64_t k = 0; k <= size / 2; k++) {
        complexes low = values[bank->places[k]], high = values[bank->places[k ? size - k : 0]];
        floats even_re = low.re + high.re, even_im = low.im - high.im;
        complexes odd = turned(low.im + high.im, high.re - low.re, bank->twiddles + 2 * k);
        power[k] = (even_re + odd.re) * (even_re + odd.re) + (even_im + odd.im) * (even_im + odd.im);
        power[size - k] = (even_re - odd.re) * (even_re - odd.re) + (even_im - odd.im) * (even_im - odd.im);
    }
}

/* With x = m 2^e and m near 1, ln x = e ln 2 + 2 atanh((m - 1) / (m + 1)). Five terms reach float precision. */
static inline floats floored_log(floats x, float floor) {
    const int32_t bits_of_root_half = 0x3f3504f3;
    x = choose(x > floor, x, (floats){0} + floor);
    ints exponent = ((ints)x - bits_of_root_half) >> 23;
    floats mantissa = (floats)((ints)x - exponent * (1 << 23));
    floats s = (mantissa - 1) / (mantissa + 1), square = s * s;
    floats series = 2 + square * (2.f / 3 + square * (2.f / 5 + square * (2.f / 7 + square * (2.f / 9))));
    return __builtin_convertvector(exponent, floats) * 0.69314718f + s * series;
}

static void log_energies(const Filterbank *bank, const floats *power, floats *restrict energies) {
    const float *weights = bank->filter_weights, offset = bank->offset, floor = bank->floor;
    for (int64_t filter = 0; filter < bank->filter_count; filter++) {
        const floats *bins = power + bank->filter_spans[2 * filter];
        const int32_t count = bank->filter_spans[2 * filter + 1];
        floats sum = (floats){0} + offset;
        for (int32_t bin = 0; bin < count; bin++) sum += bins[bin] * weights[bin];
        weights += count;
        energies[filter] = sum;
    }
    for (int64_t filter = 0; filter < bank->filter_count; filter++)
        energies[filter] = floored_log(energies[filter], floor);
}

static void write_rows(const floats *energies, int64_t width, int64_t rows, float *out) {
    int64_t column = 0;
    for (; rows == LANES && column + LANES <= width; column += LANES)
        transpose((const float *)(energies + column), LANES, out + column, width);
    for (; column < width; column++)
        for (int64_t row = 0; row < rows; row++) out[row * width + column] = energies[column][row];
}

/* `samples` are int16, or floats from -1 to 1, and cover every frame. Returns 0 when memory runs out. */
int fbank(const Filterbank *bank, const void *samples, int64_t are_int16, int64_t frame_count, float *out) {
    const int64_t size = bank->fft_size, filled = (bank->window_size + LANES - 1) / LANES * LANES;
    const int64_t vectors = size + (size / 2 + 1) + bank->filter_count + filled + (1 + bank->shift + filled / LANES);
    floats *values;
    if (posix_memalign((void **)&values, sizeof(floats), vectors * sizeof(floats))) return 0;
    memset(values, 0, vectors * sizeof(floats));
    floats *power = values + size, *energies = power + size / 2 + 1;
    float *frames = (float *)(energies + bank->filter_count);
    /* One vector in, since shape_frame looks at the sample before its first. */
    float *restrict scaled = frames + LANES * filled + LANES;

    for (int64_t first = 0; first < frame_count; first += LANES) {
        const int64_t rows = frame_count - first < LANES ? frame_count - first : LANES;
        const int64_t start = first * bank->shift, count = (rows - 1) * bank->shift + bank->window_size;
        if (are_int16)
            for (int64_t n = 0; n < count; n++) scaled[n] = ((const int16_t *)samples)[start + n];
        else
            for (int64_t n = 0; n < count; n++) scaled[n] = ((const float *)samples)[start + n] * 32768;
        for (int64_t row = 0; row < rows; row++) shape_frame(bank, scaled + row * bank->shift, frames + row * filled);
        for (int64_t n = 0; n < filled; n += LANES) transpose(frames + n, filled, (float *)(values + n), LANES);
        memset(values + filled, 0, (size - filled) * sizeof(floats));
        fft((complexes *)values, size / 2, bank->twiddles);
        power_spectrum(bank, (complexes *)values, power);
        log_energies(bank, power, energies);
        write_rows(energies, bank->filter_count, rows, out + first * bank->filter_count);
    }
    free(values);
    return 1;
}
