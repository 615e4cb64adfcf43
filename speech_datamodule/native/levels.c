/* Scales, measures and mixes signals. */

#include "vectors.h"

/* A float sums this many squares before a double takes over, so that a long signal loses no precision. */
#define RUN (64 * LANES)

void from_int16(const int16_t *restrict samples, int64_t count, float *restrict out) {
    for (int64_t n = 0; n < count; n++) out[n] = samples[n] * (1.f / 32768);
}

double energy(const float *samples, int64_t count) {
    double sum = 0;
    int64_t n = 0;
    for (; n + RUN <= count; n += RUN) {
        floats sums[4] = {0};
        for (int k = 0; k < RUN; k += 4 * LANES) {
            for (int way = 0; way < 4; way++) {
                const floats values = load(samples + n + k + way * LANES);
                sums[way] += values * values;
            }
        }
        const floats run = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        sum += ((run[0] + run[4]) + (run[1] + run[5])) + ((run[2] + run[6]) + (run[3] + run[7]));
    }
    for (; n < count; n++) sum += (double)samples[n] * samples[n];
    return sum;
}

void add_scaled(const float *samples, const float *other, double scale, int64_t count, float *out) {
    const float factor = scale;
    int64_t n = 0;
    for (; n + LANES <= count; n += LANES) store(out + n, load(samples + n) + load(other + n) * factor);
    for (; n < count; n++) out[n] = samples[n] + other[n] * factor;
}
