/* Runs kernel calls for check_platforms.py, on a platform where there is no Python.
 *
 * A call comes on standard input as a Call, followed by `size` bytes of memory. Its pointers are offsets into that
 * memory. The answer is the kernel's result, followed by the memory as the kernel left it. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t Int;

int fbank(const void *, const void *, Int, Int, float *);
int all_finite(const void *, Int);
Int decode_flac(const void *, Int, Int, Int, void *, Int, Int);
Int decode_opus(void *, void *, const void *, Int, const void *, Int, float *, Int, Int);
int find_flac_frame(const void *, Int, Int, Int, void *);
int convolve(const float *, Int, const float *, Int, Int, float *);
int polyphase(const float *, Int, const float *, Int, Int, Int, Int, float *, Int);
void interpolate(const float *, double, const float *, float *, Int);
void from_int16(const int16_t *, Int, float *);
double energy(const float *, Int);
void add_scaled(const float *, const float *, double, Int, float *);
void normal_numbers(void *, Int, float *);
void fill_columns(float *, Int, Int, Int, Int, double);
void normalize(const float *, float *, Int, Int, double, double);
int read_stored(const void *, Int, Int, Int, double, const void *, Int, Int, double, float *);
void read_wavs(const char *, const char *, void *, Int, Int, double, void *, void *);
void widen_rows(const void *, const void *, Int, Int, float *);

typedef struct {
    char name[16];
    Int size;
    union {
        Int whole;
        double real;
    } arguments[10];
} Call;

#define I(n) call->arguments[n].whole
#define D(n) call->arguments[n].real
#define P(n) (void *)(memory + I(n))
#define IS(kernel) !strcmp(call->name, kernel)

/* Stands in for libopus. Each byte becomes a sample of both channels, and a packet that starts with 0 is bad. */
static int copy_packet(void *decoder, const uint8_t *packet, int32_t size, float *out, int room, int conceals) {
    if (size > room || !packet[0]) return -1;
    for (int n = 0; n < 2 * size; n++) out[n] = packet[n / 2];
    return size;
}

static Int run(const Call *call, char *memory) {
    if (IS("fbank")) {
        /* A Filterbank is eight numbers and then five pointers. */
        Int bank[13];
        memcpy(bank, P(0), sizeof bank);
        for (int field = 8; field < 13; field++) bank[field] += (Int)memory;
        return fbank(bank, P(1), I(2), I(3), P(4));
    }
    if (IS("all_finite")) return all_finite(P(0), I(1));
    if (IS("decode_flac")) return decode_flac(P(0), I(1), I(2), I(3), P(4), I(5), I(6));
    if (IS("decode_opus")) return decode_opus(copy_packet, NULL, P(0), I(1), P(2), I(3), P(4), I(5), 2);
    if (IS("find_flac_frame")) return find_flac_frame(P(0), I(1), I(2), I(3), P(4));
    if (IS("read_stored")) return read_stored(P(0), I(1), I(2), I(3), D(4), P(5), I(6), I(7), D(8), P(9));
    if (IS("convolve")) return convolve(P(0), I(1), P(2), I(3), I(4), P(5));
    if (IS("polyphase")) return polyphase(P(0), I(1), P(2), I(3), I(4), I(5), I(6), P(7), I(8));
    if (IS("fill_columns")) fill_columns(P(0), I(1), I(2), I(3), I(4), D(5));
    else if (IS("normalize")) normalize(P(0), P(1), I(2), I(3), D(4), D(5));
    else if (IS("read_wavs")) read_wavs(P(0), P(1), P(2), I(3), I(4), D(5), P(6), P(7));
    else if (IS("widen_rows")) widen_rows(P(0), P(1), I(2), I(3), P(4));
    else if (IS("interpolate")) interpolate(P(0), D(1), P(2), P(3), I(4));
    else if (IS("from_int16")) from_int16(P(0), I(1), P(2));
    else if (IS("energy")) *(double *)P(2) = energy(P(0), I(1));
    else if (IS("add_scaled")) add_scaled(P(0), P(1), D(2), I(3), P(4));
    else if (IS("normal_numbers")) normal_numbers(P(0), I(1), P(2));
    else exit(2);
    return 1;
}

int main(void) {
    for (Call call; fread(&call, sizeof call, 1, stdin);) {
        char *memory = malloc(call.size);
        if (!memory || !fread(memory, call.size, 1, stdin)) return 1;
        const Int result = run(&call, memory);
        fwrite(&result, sizeof result, 1, stdout);
        fwrite(memory, call.size, 1, stdout);
        free(memory);
    }
    return 0;
}
