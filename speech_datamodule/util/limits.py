"""The largest inputs that are accepted. Each is checked before anything of that size is allocated."""

MAX_LINE_BYTES = 1 << 20
MAX_COLUMNS = 1000
# Arrow gives every row every key, so JSON with more distinct keys is parsed in Python, and kept as text.
MAX_TYPED_KEYS = 200
MAX_BRACE_NAMES = 100_000
MAX_YAML_VALUES = 100_000
MAX_PROMPT_CHARACTERS = 100_000
# For gzipped text: the bytes in long runs of blank lines, and its unpacked size as a multiple of its own.
MAX_BLANK_BYTES = 1 << 20
MAX_GZIP_RATIO = 300
MAX_CLIP_SECONDS = 6 * 3600
MAX_ARRAY_BYTES = 1 << 32
MAX_BATCH_BYTES = 1 << 31
MAX_BATCH_SECONDS = 6 * 3600
MAX_STAGES = 1000
# A pass may have this many draws or windows, or this many for each of its rows if that is more.
MAX_DRAWS = 10_000_000
MAX_DRAWS_PER_ROW = 30
MAX_WINDOWS_PER_ROW = 1000
# How many rows a timed segment may overlap on average, past MAX_DRAWS in all.
MAX_SEGMENTS_PER_ROW = 30

# The least and the most that a numeric setting may be, whatever its sign, unless it is 0. A setting is looked up by its
# whole key, and then by its last name. Any other may be up to MAX_NUMBER.
MAX_NUMBER = 2**63 - 1
_RANGES = [
    (0, float("inf"), "seed"),
    (1e-6, MAX_NUMBER, "max_seconds quadratic_seconds epoch_hours"),
    (1e-6, 3600, "pad_to_seconds data.crop.seconds data.long_form.seconds max_pause_seconds"),
    (1e-3, 10**6, "rate"),
    (0, 10**12, "repeat"),
    (0, 10**9, "grid max_wait_seconds min_seconds overlap_seconds data.windows.seconds row_multiple sample_scale"),
    (0, 10**8, "samples"),
    (0, 10**7, "vocab_size bos_id pad_id eos_id unk_id"),
    (0, 10**6, "pad_to_multiple min_frames max_frames window_frames window_shift dither stretch sampling"),
    (0, 10**6, "freq_width time_width time_warp mask_value"),
    (0, 384_000, "sample_rate"),
    (0, 65_536, "n_fft fft_size hop_length ctc_subsampling min_per_item max_per_item"),
    (0, 1024, "num_mel_bins n_mels n_frames_per_step num_workers workers prefetch_factor concurrency max_speakers"),
    (0, 1000, "frame_length_ms frame_shift_ms freq_masks time_masks min_count max_count token_groups alpha retries"),
    (0, 512, "max_piece_length data.transforms.deltas.win_length"),
    (0, 200, "min_db max_db min_snr max_snr"),
    (0, 60, "min_rt60 max_rt60"),
    (0, 8, "power"),
]
SETTING_RANGES = {name: (least, most) for least, most, names in _RANGES for name in names.split()}
