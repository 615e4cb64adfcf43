/* A decoder for mono 16-bit FLAC (RFC 9639), which is how speech corpora are stored.
 *
 * It only reports success or failure. Anything unusual or damaged is left to libsndfile, to decode or to explain. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_BLOCK 65536
#define LARGEST_ORDER 32
#define SAMPLE_BITS 16

typedef struct {
    const uint8_t *bytes;
    uint64_t at, end; /* in bits */
} Reader;

/* The next 57 bits or more, at the top of a word. The caller has left 8 readable bytes after the end. */
static inline uint64_t peek(const Reader *reader) {
    uint64_t word;
    if (reader->at > reader->end) return ~0ull;
    memcpy(&word, reader->bytes + reader->at / 8, 8);
    return __builtin_bswap64(word) << reader->at % 8;
}

static inline uint32_t take(Reader *reader, int bits) {
    const uint32_t value = peek(reader) >> 1 >> (63 - bits);
    reader->at += bits;
    return value;
}

static inline int32_t take_signed(Reader *reader, int bits) {
    const int32_t value = bits ? (int64_t)peek(reader) >> (64 - bits) : 0;
    reader->at += bits;
    return value;
}

/* The number of zeros before the next one. Past the end, peek gives ones, so this always stops. */
static inline uint32_t take_unary(Reader *reader) {
    uint32_t zeros = 0;
    for (; peek(reader) >> 8 == 0; reader->at += 56) zeros += 56;
    const int more = __builtin_clzll(peek(reader));
    reader->at += more + 1;
    return zeros + more;
}

static inline int32_t unfolded(uint32_t value) { return (value >> 1) ^ -(value & 1); }

static void read_rice(Reader *shared, int parameter, int32_t *restrict out, int64_t count) {
    Reader reader = *shared;
    for (const int32_t *last = out + count; out < last;) {
        /* Four codes usually fit in one load. They are decoded first, and kept only if they did. */
        if (last - out >= 4) {
            uint64_t word = peek(&reader), used = 0;
            for (int code = 0; code < 4; code++) {
                const uint32_t zeros = __builtin_clzll(word | 1), length = zeros + 1 + parameter;
                out[code] = unfolded((word >> (-length & 63)) + ((zeros - 1) << parameter));
                word <<= length & 63;
                used += length;
            }
            if (used <= 57) {
                reader.at += used;
                out += 4;
                continue;
            }
        }
        const uint32_t high = take_unary(&reader);
        *out++ = unfolded(high << parameter | take(&reader, parameter));
    }
    *shared = reader;
}

static int read_residual(Reader *reader, int32_t *samples, int64_t size, int order) {
    const int method = take(reader, 2), partition_order = take(reader, 4), parameter_bits = 4 + method;
    const int64_t partition = size >> partition_order;
    if (method > 1 || partition << partition_order != size || partition < order) return 0;
    for (int64_t start = order, stop = partition; stop <= size; start = stop, stop += partition) {
        const int parameter = take(reader, parameter_bits);
        if (parameter < (1 << parameter_bits) - 1) {
            read_rice(reader, parameter, samples + start, stop - start);
        } else {
            const int bits = take(reader, 5);
            for (int64_t n = start; n < stop; n++) samples[n] = take_signed(reader, bits);
        }
    }
    return 1;
}

/* `taps` is a constant at each call, so the sum unrolls. Weights past the true order are zero. */
static inline void predict(int32_t *samples, int64_t size, int order, const int64_t *weights, int shift, int taps) {
    int64_t latest = samples[order - 1];
    for (int64_t n = order; n < size; n++) {
        uint64_t sum = 0;
        for (int tap = taps - 1; tap > 0; tap--) sum += weights[tap] * samples[n - 1 - tap];
        /* Keeps the compiler from adding the latest sample early, or loading it back through a vector. */
        __asm__("" : "+r"(sum));
        latest = (int32_t)(samples[n] + ((int64_t)(sum + weights[0] * latest) >> shift));
        samples[n] = latest;
    }
}

static int read_predicted(Reader *reader, int32_t *samples, int64_t size, int kind, int bits) {
    static const int8_t fixed_weights[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
    const int is_fixed = kind < 32, order = is_fixed ? kind - 8 : kind - 31;
    int64_t weights[LARGEST_ORDER] = {0};
    int shift = 0;
    if (order < 0 || order > size || (is_fixed && order > 4)) return 0;
    for (int n = 0; n < order; n++) samples[n] = take_signed(reader, bits);
    if (is_fixed) {
        for (int tap = 0; tap < order; tap++) weights[tap] = fixed_weights[order][tap];
    } else {
        const int precision = take(reader, 4) + 1;
        shift = take_signed(reader, 5);
        if (precision == 16 || shift < 0) return 0;
        for (int tap = 0; tap < order; tap++) weights[tap] = take_signed(reader, precision);
    }
    if (!read_residual(reader, samples, size, order)) return 0;
    if (order <= 4) predict(samples, size, order, weights, shift, 4);
    else if (order <= 8) predict(samples, size, order, weights, shift, 8);
    else if (order <= 12) predict(samples, size, order, weights, shift, 12);
    else predict(samples, size, order, weights, shift, LARGEST_ORDER);
    return 1;
}

static int read_subframe(Reader *reader, int32_t *samples, int64_t size, int16_t *out) {
    const int kind = take(reader, 7);
    const uint32_t wasted_bits = take(reader, 1) ? take_unary(reader) + 1 : 0;
    if (kind >= 64 || wasted_bits >= SAMPLE_BITS) return 0;
    const int bits = SAMPLE_BITS - wasted_bits;
    if (kind == 0) {
        const int32_t constant = take_signed(reader, bits);
        for (int64_t n = 0; n < size; n++) samples[n] = constant;
    } else if (kind == 1) {
        for (int64_t n = 0; n < size; n++) samples[n] = take_signed(reader, bits);
    } else if (!read_predicted(reader, samples, size, kind, bits)) {
        return 0;
    }
    /* A prediction may not fit in `bits`. Raised by half their range, samples that fit have no higher bit set. */
    uint32_t raised = 0;
    for (int64_t n = 0; n < size; n++) {
        raised |= samples[n] + (1u << (bits - 1));
        out[n] = (uint32_t)samples[n] << wasted_bits;
    }
    return raised >> bits == 0;
}

static uint8_t header_crc_of(const uint8_t *bytes, const uint8_t *end) {
    uint8_t crc = 0;
    for (; bytes < end; bytes++) {
        crc ^= *bytes;
        for (int bit = 0; bit < 8; bit++) crc = crc << 1 ^ (crc >> 7) * 7;
    }
    return crc;
}

/* Where a frame says that it is: at a number of frames, or of samples. */
typedef struct {
    int64_t number;
    int counts_samples;
} Place;

/* The frame's number of samples, or 0 unless it is mono and 16 bits. */
static int64_t read_frame_header(Reader *reader, Place *where) {
    const uint8_t *start = reader->bytes + reader->at / 8;
    if (take(reader, 15) != 0x7ffc) return 0;
    const int counts_samples = take(reader, 1), size_code = take(reader, 4), rate_code = take(reader, 4);
    const int channel_code = take(reader, 4), depth_code = take(reader, 4);
    if (size_code == 0 || rate_code == 15 || channel_code != 0 || (depth_code != 0 && depth_code != 8)) return 0;

    /* The frame's place is coded like UTF-8. */
    const int leading_ones = __builtin_clzll(~peek(reader) | 1);
    if (leading_ones == 1 || leading_ones > 7) return 0;
    uint64_t place = take(reader, 8) & (0x7f >> leading_ones);
    for (int byte = 1; byte < leading_ones; byte++) {
        if (take(reader, 2) != 2) return 0;
        place = place << 6 | take(reader, 6);
    }
    *where = (Place){place, counts_samples};

    int64_t size = size_code == 1 ? 192 : size_code < 6 ? 144 << size_code : 1 << size_code;
    if (size_code == 6 || size_code == 7) size = take(reader, size_code == 6 ? 8 : 16) + 1;
    /* The rate, which the stream's header gave already, and the checksum. */
    reader->at += (rate_code == 12 ? 8 : rate_code > 12 ? 16 : 0) + 8;
    return reader->at > reader->end || header_crc_of(start, reader->bytes + reader->at / 8) ? 0 : size;
}

static uint16_t crc_tables[8][256];

__attribute__((constructor)) static void make_crc_tables(void) {
    for (int byte = 0; byte < 256; byte++) {
        uint16_t crc = byte << 8;
        for (int table = 0; table < 8; table++) {
            for (int bit = 0; bit < 8; bit++) crc = crc << 1 ^ (crc >> 15 ? 0x8005 : 0);
            crc_tables[table][byte] = crc;
        }
    }
}

static uint16_t crc_of(const uint8_t *bytes, const uint8_t *end) {
    uint16_t crc = 0;
    for (; end - bytes >= 8; bytes += 8) {
        uint16_t next = crc_tables[7][bytes[0] ^ crc >> 8] ^ crc_tables[6][bytes[1] ^ (crc & 0xff)];
        for (int at = 2; at < 8; at++) next ^= crc_tables[7 - at][bytes[at]];
        crc = next;
    }
    for (; bytes < end; bytes++) crc = crc << 8 ^ crc_tables[0][*bytes ^ crc >> 8];
    return crc;
}

/* Looks in some bytes of a stream for the frame that holds the sample `wanted`. They have 8 readable bytes after them.
 *
 * Writes its offset, its first sample and its size to `found`, or else those of the nearest frame that it saw.
 * Sound may look like a header by chance, so this is only a hint until the frame is decoded. `block` is the size of
 * every frame but the last, or 0 if that varies. Returns 0 if it saw no frame. */
int find_flac_frame(const uint8_t *bytes, int64_t size, int64_t block, int64_t wanted, int64_t *found) {
    int has_seen = 0;
    for (const uint8_t *at = bytes; (at = memchr(at, 0xff, bytes + size - at)); at++) {
        if (at[1] >> 1 != 0x7c) continue;
        Reader reader = {at, 0, 8 * (bytes + size - at)};
        Place place;
        const int64_t samples = read_frame_header(&reader, &place);
        if (samples == 0 || !(place.counts_samples || block)) continue;
        found[0] = at - bytes;
        found[1] = place.counts_samples ? place.number : place.number * block;
        found[2] = samples;
        has_seen = 1;
        if (found[1] + samples > wanted) break;
    }
    return has_seen;
}

/* Decodes whole frames until `out` has `count` samples or more, and at most `room`. Returns the bytes used, or 0.
 *
 * `frames` starts at the frame `first_frame`, which must start at `first_sample`. It has 8 readable bytes after its
 * `size`. */
int64_t decode_flac(
    const uint8_t *frames, int64_t size, int64_t first_frame, int64_t first_sample, int16_t *out, int64_t count,
    int64_t room
) {
    /* The predictor's unused taps reach back before the first sample. */
    int32_t *history = malloc((LARGEST_ORDER + LARGEST_BLOCK) * sizeof(int32_t));
    if (!history) return 0;
    memset(history, 0, LARGEST_ORDER * sizeof(int32_t));
    Reader reader = {frames, 0, 8 * size};
    int64_t done = 0;
    for (int64_t frame = first_frame; done < count; frame++) {
        const uint8_t *start = frames + reader.at / 8;
        Place place;
        const int64_t block = read_frame_header(&reader, &place);
        if (block == 0 || block > room - done) break;
        if (place.number != (place.counts_samples ? first_sample + done : frame)) break;
        if (!read_subframe(&reader, history + LARGEST_ORDER, block, out + done)) break;
        /* Zeros fill the last byte. With its own checksum after them, a whole frame sums to zero. */
        if (take(&reader, -reader.at % 8)) break;
        reader.at += 16;
        if (reader.at > reader.end || crc_of(start, frames + reader.at / 8)) break;
        done += block;
    }
    free(history);
    return done >= count ? reader.at / 8 : 0;
}
