/* A batch of plain WAV files: 16-bit mono at the wanted rate. Any other file is left to Python, which names its fault. */

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "vectors.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

/* As in storage/blob.py and storage/sounds/pcm.py. */
#define HEAD_BYTES 512
#define TOLERATED_BYTES 128
#define PATH_BYTES 4096

typedef int16_t shorts __attribute__((vector_size(2 * LANES)));

/* corpus/wav_batch.py lists the same fields in the same order. */
typedef struct {
    int64_t name_start, name_stop; /* in `names` */
    int64_t first, most;           /* the first sample that is wanted, and how many there is room for */
    int64_t place;                 /* in `out` */
    int64_t count;                 /* how many were read. It stays 0 for a file that is left to Python. */
    int64_t file_samples, file_bytes;
} Wav;

static uint32_t number_at(const uint8_t *bytes, int size) {
    uint32_t value = 0;
    memcpy(&value, bytes, size);
    return value;
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* `folders` are each ended by a zero, with one more after the last. */
static int open_in(const char *folders, const char *name, int64_t size) {
    if (size <= 0 || size >= PATH_BYTES || memchr(name, 0, size) || memchr(name, ':', size) || memchr(name, '|', size))
        return -1;
    for (const char *folder = folders; *folder; folder += strlen(folder) + 1) {
        char path[PATH_BYTES];
        const int64_t before = *name == '/' ? 0 : strlen(folder) + 1;
        if (before + size >= PATH_BYTES) return -1;
        if (before) {
            memcpy(path, folder, before);
            path[before - 1] = '/';
        }
        memcpy(path + before, name, size);
        path[before + size] = 0;
        const int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        if (descriptor >= 0 || errno != ENOENT) return descriptor;
    }
    return -1;
}

/* Returns where the samples start, and sets their number, or returns 0. */
static int64_t find_samples(const uint8_t *head, int64_t size, int64_t sample_rate, Wav *wav) {
    if (size < 12 || memcmp(head, "RIFF", 4) || memcmp(head + 8, "WAVE", 4)) return 0;
    int is_plain = 0;
    for (int64_t at = 12; at + 8 <= size;) {
        const uint8_t *chunk = head + at;
        const int64_t bytes = number_at(chunk + 4, 4);
        at += 8;
        if (!memcmp(chunk, "fmt ", 4))
            is_plain = bytes >= 16 && at + 16 <= size && number_at(head + at, 2) == 1 && number_at(head + at + 2, 2) == 1 &&
                       number_at(head + at + 4, 4) == sample_rate && number_at(head + at + 14, 2) == 16;
        if (!memcmp(chunk, "data", 4)) {
            const int64_t spare = wav->file_bytes - at - bytes;
            wav->file_samples = bytes / 2;
            return is_plain && spare >= 0 && spare <= TOLERATED_BYTES ? at : 0;
        }
        at += bytes + bytes % 2;
    }
    return 0;
}

/* It stops after a file that takes `slow_seconds` to open, since Python can open the rest side by side. */
void read_wavs(const char *folders, const char *names, Wav *wavs, int64_t count, int64_t sample_rate, double slow_seconds,
               uint8_t *heads, int16_t *out) {
    for (Wav *wav = wavs; wav < wavs + count; wav++, heads += HEAD_BYTES) {
        const double start = seconds_now();
        const int descriptor = open_in(folders, names + wav->name_start, wav->name_stop - wav->name_start);
        const int64_t head_size = descriptor < 0 ? 0 : pread(descriptor, heads, HEAD_BYTES, 0);
        const int is_slow = seconds_now() - start > slow_seconds;
        if (descriptor >= 0) {
            /* Calling fstat would make a wheel need glibc 2.33. */
            wav->file_bytes = lseek(descriptor, 0, SEEK_END);
            const int64_t offset = find_samples(heads, head_size, sample_rate, wav);
            const int64_t left = wav->file_samples - wav->first, wanted = left < wav->most ? left : wav->most;
            if (offset && wanted > 0 && pread(descriptor, out + wav->place, 2 * wanted, offset + 2 * wav->first) == 2 * wanted)
                wav->count = wanted;
            close(descriptor);
        }
        if (is_slow) return;
    }
}

/* A batch is larger than the CPU's own cache, and is next read by a copy. So it is written past the cache. */
static inline void store_far(float *to, floats values) {
#ifdef __AVX__
    _mm256_stream_ps(to, values);
#else
    store(to, values);
#endif
}

static void widen(const int16_t *samples, int64_t count, int64_t steps, float *out) {
    int64_t n = 0;
    for (; n < steps && (uintptr_t)(out + n) % sizeof(floats); n++) out[n] = n < count ? samples[n] * 0x1p-15f : 0;
    for (; n + LANES <= count; n += LANES) {
        shorts some;
        memcpy(&some, samples + n, sizeof some);
        store_far(out + n, __builtin_convertvector(__builtin_convertvector(some, ints), floats) * 0x1p-15f);
    }
    for (; n < steps && (n < count || (uintptr_t)(out + n) % sizeof(floats)); n++)
        out[n] = n < count ? samples[n] * 0x1p-15f : 0;
    for (; n + LANES <= steps; n += LANES) store_far(out + n, (floats){0});
    for (; n < steps; n++) out[n] = 0;
}

/* Fills `out`, which is (count, steps), with rows from -1 to 1 and their padding. Each row is a place and a size. */
void widen_rows(const int16_t *samples, const int64_t *rows, int64_t count, int64_t steps, float *out) {
    for (int64_t row = 0; row < count; row++) widen(samples + rows[2 * row], rows[2 * row + 1], steps, out + row * steps);
#ifdef __AVX__
    _mm_sfence();
#endif
}
