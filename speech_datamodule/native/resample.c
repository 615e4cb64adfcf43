/* The two filters that change a signal's speed. features/resampling.py makes their weights. */

#include <stdlib.h>

#include "fft.h"

/* The periods in a block, which is the size of the FFT. */
#define PERIOD_BITS 7
#define PERIODS (1 << PERIOD_BITS)
/* The room for one phase. The spare value keeps the phases out of each other's sets in the cache. */
#define ROOM (PERIODS + 1)
/* Each lane has one block as its real parts and the next as its imaginary parts, which a real filter keeps apart. */
#define BLOCKS (2 * LANES)
/* The output phases that are summed together. */
#define GROUP 5

/* The fractions of a sample for which interpolate has weights, and the outputs that it places at once. */
#define FRACTIONS 256
#define RUN 256

static float twiddles[4 * PERIODS];
static int32_t places[PERIODS];

__attribute__((constructor)) static void make_tables(void) { make_fft_tables(PERIOD_BITS, twiddles, places); }

/* Returns samples `first` to `first + size`. If they pass an end of the signal, they go in `spare` with zeros. */
static const float *window(const float *samples, int64_t count, int64_t first, int64_t size, float *spare) {
    if (first >= 0 && first + size <= count) return samples + first;
    const int64_t low = first > 0 ? first : 0, high = first + size < count ? first + size : count;
    memset(spare, 0, size * sizeof(float));
    if (low < high) memcpy(spare + (low - first), samples + low, (high - low) * sizeof(float));
    return spare;
}

/* Deals the samples of blocks that start `hop` apart to their slots. */
static void deal(const float *from, int64_t hop, const int32_t *slots, int64_t size, complexes *restrict phases) {
    for (int64_t n = 0; n < size; n += LANES) {
        floats square[LANES];
        transpose(from + n, 2 * hop, (float *)square, LANES);
        for (int k = 0; k < LANES; k++) phases[slots[n + k]].re = square[k];
        transpose(from + hop + n, 2 * hop, (float *)square, LANES);
        for (int k = 0; k < LANES; k++) phases[slots[n + k]].im = square[k];
    }
}

/* The reverse of deal, for blocks that lie end to end. */
static void collect(const complexes *phases, const int32_t *slots, int64_t size, float *restrict to) {
    for (int64_t next = 0; next < size; next += LANES) {
        const int64_t n = next + LANES <= size ? next : size - LANES;
        floats square[LANES];
        for (int k = 0; k < LANES; k++) square[k] = phases[slots[n + k]].re;
        transpose((float *)square, LANES, to + n, 2 * size);
        for (int k = 0; k < LANES; k++) square[k] = phases[slots[n + k]].im;
        transpose((float *)square, LANES, to + size + n, 2 * size);
    }
}

/* At each frequency, the outputs are a matrix times the inputs. They are put at the opposite frequency, which makes the
 * forward FFT its own inverse. */
static void multiply(const complexes *inputs, int64_t in_phases, const float *gains, complexes *restrict outputs,
                     int64_t groups) {
    for (int64_t frequency = 0; frequency < PERIODS; frequency++) {
        const int64_t opposite = (PERIODS - frequency) % PERIODS;
        for (int64_t group = 0; group < groups; group++) {
            complexes sums[GROUP] = {0};
#pragma GCC unroll 1
            for (int64_t phase = 0; phase < in_phases; phase++) {
                const complexes value = inputs[phase * ROOM + places[frequency]];
                for (int k = 0; k < GROUP; k++, gains += 2) {
                    sums[k].re = sums[k].re + value.re * gains[0] - value.im * gains[1];
                    sums[k].im = sums[k].im + value.im * gains[0] + value.re * gains[1];
                }
            }
            for (int k = 0; k < GROUP; k++) outputs[(group * GROUP + k) * ROOM + opposite] = sums[k];
        }
    }
}

/* A polyphase filter, by overlap-save. A period has `in_phases` samples and gives `out_phases`. The first period's
 * outputs read `reach` periods, at most PERIODS - 8, from sample `first`, which may be negative. `gains` is complex,
 * with the shape (PERIODS, groups, in_phases, GROUP). Returns 0 when memory runs out. */
int polyphase(const float *samples, int64_t count, const float *gains, int64_t in_phases, int64_t out_phases,
              int64_t reach, int64_t first, float *out, int64_t out_count) {
    const int64_t groups = (out_phases + GROUP - 1) / GROUP, kept = PERIODS - reach + 1;
    const int64_t in_size = PERIODS * in_phases, hop = kept * in_phases, out_size = kept * out_phases;
    const int64_t taken = (BLOCKS - 1) * hop + in_size, given = BLOCKS * out_size;
    const int64_t values = (in_phases + groups * GROUP) * ROOM, spare_size = taken > given ? taken : given;
    complexes *inputs;
    const size_t bytes = values * sizeof(complexes) + (in_size + out_size + spare_size) * sizeof(float);
    if (posix_memalign((void **)&inputs, sizeof(complexes), bytes)) return 0;
    complexes *outputs = inputs + in_phases * ROOM;
    int32_t *in_slots = (int32_t *)(inputs + values), *out_slots = in_slots + in_size;
    float *spare = (float *)(out_slots + out_size);
    for (int64_t period = 0; period < PERIODS; period++)
        for (int64_t phase = 0; phase < in_phases; phase++)
            in_slots[period * in_phases + phase] = phase * ROOM + period;
    for (int64_t period = 0; period < kept; period++)
        for (int64_t phase = 0; phase < out_phases; phase++)
            out_slots[period * out_phases + phase] = phase * ROOM + places[period];

    for (int64_t done = 0; done < out_count; done += given, first += BLOCKS * hop) {
        deal(window(samples, count, first, taken, spare), hop, in_slots, in_size, inputs);
        for (int64_t phase = 0; phase < in_phases; phase++) fft(inputs + phase * ROOM, PERIODS, twiddles);
        multiply(inputs, in_phases, gains, outputs, groups);
        for (int64_t phase = 0; phase < out_phases; phase++) fft(outputs + phase * ROOM, PERIODS, twiddles);
        const int is_whole = done + given <= out_count;
        collect(outputs, out_slots, out_size, is_whole ? out + done : spare);
        if (!is_whole) memcpy(out + done, spare, (out_count - done) * sizeof(float));
    }
    free(inputs);
    return 1;
}

/* Output n is a sum of the 16 samples from floor(n step), which must all exist. `weights` is (FRACTIONS + 1, 16), for
 * evenly spaced fractions of a sample from 0 to 1. Between two of them, the weights are interpolated. */
void interpolate(const float *samples, double step, const float *weights, float *out, int64_t count) {
    for (int64_t done = 0; done < count; done += RUN) {
        /* Counted from a run's first sample, the times fit in 32 bits, so they are found a vector at a time. */
        const int64_t first = done * step, size = count - done < RUN ? count - done : RUN;
        int32_t starts[RUN], rows[RUN];
        float shares[RUN], results[RUN];
        floats products[RUN];
        for (int32_t n = 0; n < RUN; n++) {
            const double time = (((double)done + n) * step - first) * FRACTIONS;
            const int32_t whole = time;
            starts[n] = whole / FRACTIONS;
            rows[n] = whole % FRACTIONS * 2 * LANES;
            shares[n] = time - whole;
        }
        for (int64_t n = 0; n < size; n++) {
            const float *from = samples + first + starts[n], *row = weights + rows[n];
            const floats low = load(from), high = load(from + LANES);
            const floats before = low * load(row) + high * load(row + LANES);
            const floats after = low * load(row + 2 * LANES) + high * load(row + 3 * LANES);
            products[n] = before + (after - before) * shares[n];
        }
        for (int64_t n = size; n % LANES; n++) products[n] = (floats){0};
        for (int64_t n = 0; n < size; n += LANES) store(results + n, totals(products + n));
        memcpy(out + done, results, size * sizeof(float));
    }
}
