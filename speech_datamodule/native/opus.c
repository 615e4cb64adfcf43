/* The loop over Opus packets. The caller passes libopus's function, so building needs neither its headers nor itself. */

#include <stdint.h>

/* opus_decode_float, or opus_multistream_decode_float. */
typedef int Decode(void *decoder, const uint8_t *packet, int32_t size, float *out, int room, int conceals);

/* 120 ms at 48 kHz. */
#define MOST_PACKET_SAMPLES 5760

/* Packet n is the bytes from bounds[n] to bounds[n + 1]. `out` has room for `count` samples of each channel.
 * Returns the number of samples that were decoded, which stops at the first bad packet. */
int64_t decode_opus(Decode *decode, void *decoder, const uint8_t *bytes, int64_t size, const int64_t *bounds,
                    int64_t packet_count, float *out, int64_t count, int64_t channels) {
    int64_t done = 0;
    for (int64_t n = 0; n < packet_count; n++) {
        const int64_t start = bounds[n], stop = bounds[n + 1];
        if (start < 0 || stop < start || stop > size || stop - start > INT32_MAX) break;
        /* libopus would take an empty packet for a lost one, and make up audio. */
        if (start == stop) continue;
        const int room = count - done < MOST_PACKET_SAMPLES ? count - done : MOST_PACKET_SAMPLES;
        const int added = decode(decoder, bytes + start, stop - start, out + done * channels, room, 0);
        if (added < 0) break;
        done += added;
    }
    return done;
}
