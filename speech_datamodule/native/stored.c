/* A whole batch of stored features, from Kaldi archives or .npy files. On failure, Python finds the cause. */

/* Products are rounded before they are added, as in NumPy, so both readers give the same bits. */
#ifdef __clang__
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off")
#endif

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "vectors.h"

#define PAGE_BYTES 4096
#define HEADER_BYTES 22
#define NPY_HEADER_BYTES 128
#define KNOWN_SIZES 64

int all_finite(const int32_t *float_bits, int64_t count);
void normalize(const float *in, float *out, int64_t rows, int64_t width, double least_variance, double unbiased_offset);
void fill_columns(float *values, int64_t rows, int64_t width, int64_t start, int64_t stop, double value);

typedef struct {
    int64_t descriptor, offset, rows, start, count;
} Chunk;

typedef struct {
    float least, spread;
    int32_t rows, columns;
} CompressedHeader;

typedef struct {
    int64_t descriptor, bytes;
} FileSize;

/* Reading a part of a matrix does not show that the file is cut short after it, so the file's size must.
 * Sizes are remembered, as asking for one takes a tenth as long as reading a chunk. */
static int holds_all_rows(const Chunk *chunk, int64_t header_bytes, int64_t row_bytes, FileSize *sizes) {
    if (chunk->count == chunk->rows) return 1;
    FileSize *size = sizes + chunk->descriptor % KNOWN_SIZES;
    if (size->bytes == 0 || size->descriptor != chunk->descriptor) {
        /* Calling fstat would make a wheel need glibc 2.33. Every read gives its own offset, so seeking is harmless. */
        const int64_t bytes = lseek(chunk->descriptor, 0, SEEK_END);
        if (bytes < 0) return 0;
        *size = (FileSize){chunk->descriptor, bytes};
    }
    /* A product could overflow. */
    return (size->bytes - chunk->offset - header_bytes) / row_bytes >= chunk->rows;
}

static int read_fully(const Chunk *chunk, int64_t offset, void *to, int64_t size) {
    return pread(chunk->descriptor, to, size, chunk->offset + offset) == size;
}

static int32_t int_at(const uint8_t *bytes) {
    int32_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

/* Up to eight columns, each stored as a run of bytes, `stride` apart. */
static void decode_columns(const uint8_t *bytes, int64_t stride, const uint8_t *coded, const CompressedHeader *header,
                           int64_t columns, int64_t rows, float *out) {
    floats percentiles[4] = {{0}};
    for (int column = 0; column < columns; column++)
        for (int which = 0; which < 4; which++)
            percentiles[which][column] = coded[8 * column + 2 * which] | coded[8 * column + 2 * which + 1] << 8;
    for (int which = 0; which < 4; which++)
        percentiles[which] = percentiles[which] * (header->spread / 65535) + header->least;
    const floats low = (percentiles[1] - percentiles[0]) / 64, middle = (percentiles[2] - percentiles[1]) / 128;
    const floats high = (percentiles[3] - percentiles[2]) / 63;

    /* Four rows of each column make one lane, and shifts then peel them off. */
    for (int64_t first = 0; first < rows; first += 4) {
        ints packed;
        for (int column = 0; column < LANES; column++)
            packed[column] = int_at(bytes + (column < columns ? column : 0) * stride + first);
        for (int row = 0; row < 4 && first + row < rows; row++) {
            const floats code = __builtin_convertvector(packed >> 8 * row & 255, floats);
            floats value = choose(code > 64, percentiles[1] + middle * (code - 64), percentiles[0] + low * code);
            value = choose(code > 192, percentiles[2] + high * (code - 192), value);
            if (columns == LANES) store(out + (first + row) * header->columns, value);
            else memcpy(out + (first + row) * header->columns, &value, columns * sizeof(float));
        }
    }
}

static int read_by_percentiles(const Chunk *chunk, const CompressedHeader *header, uint8_t *scratch, float *out) {
    const int64_t width = header->columns, headers = HEADER_BYTES - 1, data = headers + 8 * width;
    uint8_t *bytes = scratch + 8 * width;
    int64_t stride = chunk->count;
    if (chunk->rows - chunk->count < PAGE_BYTES) {
        stride = chunk->rows;
        if (!read_fully(chunk, headers, scratch, 8 * width + width * stride)) return 0;
        bytes += chunk->start;
    } else {
        if (!read_fully(chunk, headers, scratch, 8 * width)) return 0;
        for (int64_t column = 0; column < width; column++)
            if (!read_fully(chunk, data + column * chunk->rows + chunk->start, bytes + column * stride, stride)) return 0;
    }
    for (int64_t column = 0; column < width; column += LANES) {
        if (width - column >= LANES)
            decode_columns(bytes + column * stride, stride, scratch + 8 * column, header, LANES, chunk->count, out + column);
        else
            decode_columns(bytes + column * stride, stride, scratch + 8 * column, header, width - column, chunk->count,
                           out + column);
    }
    return 1;
}

static int read_scaled(const Chunk *chunk, const CompressedHeader *header, int value_bytes, const void *restrict scratch,
                       float *restrict out) {
    const int64_t count = chunk->count * header->columns, offset = chunk->start * header->columns * value_bytes;
    const float least = header->least, step = header->spread / (value_bytes == 1 ? 255 : 65535);
    if (!read_fully(chunk, HEADER_BYTES + offset, (void *)scratch, count * value_bytes)) return 0;
    if (value_bytes == 1)
        for (int64_t n = 0; n < count; n++) out[n] = ((const uint8_t *)scratch)[n] * step + least;
    else
        for (int64_t n = 0; n < count; n++) out[n] = ((const uint16_t *)scratch)[n] * step + least;
    return 1;
}

static int read_floats(const Chunk *chunk, int64_t header_bytes, int64_t width, FileSize *sizes, float *out) {
    return holds_all_rows(chunk, header_bytes, width * 4, sizes) &&
           read_fully(chunk, header_bytes + chunk->start * width * 4, out, chunk->count * width * 4);
}

/* Exactly the header that NumPy writes for a float32 matrix of this shape. */
static int is_usual_npy(const uint8_t *head, int64_t rows, int64_t width) {
    char expected[NPY_HEADER_BYTES];
    const int size = snprintf(expected, sizeof expected, "{'descr': '<f4', 'fortran_order': False, 'shape': (%lld, %lld), }",
                              (long long)rows, (long long)width);
    return !memcmp(head, "\x93NUMPY\1\0\x76\0", 10) && !memcmp(head + 10, expected, size);
}

static int read_chunk(const Chunk *chunk, int64_t width, FileSize *sizes, uint8_t *scratch, float *out) {
    uint8_t head[NPY_HEADER_BYTES] = {0};
    if (pread(chunk->descriptor, head, sizeof head, chunk->offset) < HEADER_BYTES) return 0;
    if (head[0])
        return is_usual_npy(head, chunk->rows, width) && read_floats(chunk, NPY_HEADER_BYTES, width, sizes, out);
    if (!memcmp(head, "\0BFM \4", 6))
        return int_at(head + 6) == chunk->rows && head[10] == 4 && int_at(head + 11) == width &&
               read_floats(chunk, 15, width, sizes, out);
    const int by_percentiles = !memcmp(head, "\0BCM ", 5);
    if (!by_percentiles && memcmp(head, "\0BCM2 ", 6) && memcmp(head, "\0BCM3 ", 6)) return 0;
    CompressedHeader header;
    memcpy(&header, head + (by_percentiles ? 5 : 6), sizeof header);
    if (header.rows != chunk->rows || header.columns != width) return 0;
    const int value_bytes = head[4] == '2' ? 2 : 1;
    const int64_t header_bytes = by_percentiles ? HEADER_BYTES - 1 + 8 * width : HEADER_BYTES;
    if (!holds_all_rows(chunk, header_bytes, width * value_bytes, sizes)) return 0;
    return by_percentiles ? read_by_percentiles(chunk, &header, scratch, out)
                          : read_scaled(chunk, &header, value_bytes, scratch, out);
}

/* A span that is backwards or leaves the matrix is skipped, so that no argument can write outside it. */
static void mask(float *values, int64_t rows, int64_t width, const int64_t *spans, int64_t count, int64_t of_bins,
                 double value) {
    for (int64_t which = 0; which < count; which++) {
        const int64_t start = spans[2 * which], stop = spans[2 * which + 1];
        if (start < 0 || start > stop || stop > (which < of_bins ? width : rows)) continue;
        if (which < of_bins) fill_columns(values, rows, width, start, stop, value);
        else fill_columns(values + start * width, stop - start, width, 0, width, value);
    }
}

/* `out` is (chunk_count, steps, width), and no chunk has more than `steps` rows. Returns 1 if all were read. */
int read_stored(const Chunk *chunks, int64_t chunk_count, int64_t steps, int64_t width, double least_variance,
                const int64_t *spans, int64_t masks, int64_t masks_of_bins, double mask_value, float *out) {
    uint8_t *scratch = malloc(width * (8 + 2 * steps + PAGE_BYTES) + 4);
    FileSize sizes[KNOWN_SIZES] = {{0}};
    int is_read = scratch != NULL;
    for (const Chunk *chunk = chunks; is_read && chunk < chunks + chunk_count; chunk++, out += steps * width) {
        is_read = read_chunk(chunk, width, sizes, scratch, out);
        if (is_read && least_variance > 0) normalize(out, out, chunk->count, width, least_variance, 0);
        /* Normalising spreads a NaN or an infinity over its whole column, so checking one row is enough. */
        is_read = is_read && all_finite((const int32_t *)out, (least_variance > 0 ? 1 : chunk->count) * width);
        mask(out, chunk->count, width, spans + 2 * masks * (chunk - chunks), masks, masks_of_bins, mask_value);
        memset(out + chunk->count * width, 0, (steps - chunk->count) * width * sizeof(float));
    }
    free(scratch);
    return is_read;
}
