/* A log mel filterbank. Each vector lane works on a frame of its own, so the FFT needs no shuffles. */

#include <stdlib.h>

#include "fft.h"

/* features/fbank_kernels.py fills this in, and lists the same fields in the same order. */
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
