/* The float32 normal numbers that NumPy draws from a PCG64, by Marsaglia and Tsang's ziggurat of 256 layers.
 * NumPy takes several times as long, mostly for a call and a branch on each random sign. */

#include <math.h>
#include <stdint.h>
#include <string.h>

#define LAYERS 256
#define TAIL_START 3.6541528853610088
#define STEPS 0x1p23

typedef unsigned __int128 Wide;

/* As in NumPy's `bit_generator.state`. Each step gives two 32-bit numbers, and the second is kept as `spare`. */
typedef struct {
    Wide state, increment;
    uint64_t has_spare, spare;
} Generator;

static float step_widths[2 * LAYERS]; /* of each layer, and then the same with a minus sign */
static float heights[LAYERS];         /* of the bell curve at each layer's edge */
static uint32_t sure_steps[LAYERS];   /* fewer steps than this are under the curve at any height in the layer */

/* Calling exp or log would make a wheel need glibc 2.29. */
static double bell(double x) { return 1 + expm1(-0.5 * x * x); }
static double edge_at(double height) { return sqrt(-2 * log1p(height - 1)); }

/* Layer 0 is the base with the tail, and the others count down from the top. All have the same area. */
__attribute__((constructor)) static void make_layers(void) {
    double edge = TAIL_START, height = bell(edge);
    const double area = edge * height + sqrt(M_PI / 2) * erfc(edge * M_SQRT1_2);
    step_widths[0] = area / height / STEPS;
    heights[0] = 1;
    sure_steps[0] = lround(edge * height / area * STEPS);
    for (int layer = LAYERS - 1; layer > 0; layer--) {
        step_widths[layer] = edge / STEPS;
        heights[layer] = height;
        height += area / edge;
        const double next_edge = layer > 1 ? edge_at(height) : 0;
        sure_steps[layer] = lround(next_edge / edge * STEPS);
        edge = next_edge;
    }
    for (int layer = 0; layer < LAYERS; layer++) step_widths[LAYERS + layer] = -step_widths[layer];
}

static inline uint32_t next_bits(Generator *generator) {
    generator->has_spare = !generator->has_spare;
    if (!generator->has_spare) return generator->spare;
    generator->state = generator->state * ((Wide)0x2360ed051fc65da4 << 64 | 0x4385df649fccf645) + generator->increment;
    const uint64_t high = generator->state >> 64, folded = high ^ (uint64_t)generator->state, turn = high >> 58;
    const uint64_t bits = folded >> turn | folded << (-turn & 63);
    generator->spare = bits >> 32;
    return bits;
}

static inline float next_uniform(Generator *generator) { return (next_bits(generator) >> 8) * 0x1p-24f; }

/* Each volatile keeps a product from being fused with a sum, which would round it differently from NumPy's. */
static inline float next_normal(Generator *generator) {
    for (;;) {
        const uint32_t bits = next_bits(generator), layer = bits % LAYERS, steps = bits >> 9;
        const float value = (int32_t)steps * step_widths[bits % (2 * LAYERS)];
        if (__builtin_expect(steps < sure_steps[layer], 1)) return value;
        while (layer == 0) {
            volatile float beyond = (float)(-1 / TAIL_START) * log1pf(-next_uniform(generator));
            if (-2 * log1pf(-next_uniform(generator)) > beyond * beyond)
                return (steps & 256 ? -1 : 1) * ((float)TAIL_START + beyond);
        }
        volatile float rise = (heights[layer - 1] - heights[layer]) * next_uniform(generator);
        if (heights[layer] + rise < bell(value)) return value;
    }
}

/* `state` is a Generator, which need not be aligned. It is left as NumPy would leave it. */
void normal_numbers(void *state, int64_t count, float *out) {
    Generator generator;
    memcpy(&generator, state, sizeof generator);
    for (int64_t n = 0; n < count; n++) out[n] = next_normal(&generator);
    memcpy(state, &generator, sizeof generator);
}
