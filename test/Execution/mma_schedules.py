"""Schedules of the Sm80 back end that fit the least shared memory of its targets."""

FIELDS = "tile_rows row_step tile_columns tile_k stages warps warps_m occupancy dynamic_scheduler"


def force(*values, others=""):
    return " ".join([*map("{}={}".format, FIELDS.split(), values), others]).strip()


# Each extreme of each field, and both kinds of store. Some pipelines hold several tiles.
MMA_SCHEDULES = [
    force(8, 8, 64, 256, 2, 4, 1, 1, 0),
    force(16, 8, 64, 64, 9, 4, 1, 1, 1, others="gate_up.k_splits=3 down.k_splits=2"),
    force(24, 8, 128, 64, 2, 8, 1, 2, 1),
    force(48, 8, 256, 64, 2, 4, 1, 1, 0, others="discard=1"),
    force(64, 16, 64, 64, 2, 4, 1, 3, 1),
    force(96, 8, 128, 64, 3, 8, 2, 1, 1, others="router.warps=8 router.warps_m=2"),
    force(128, 16, 256, 64, 2, 8, 1, 1, 0, others="down.k_splits=2"),
    force(256, 64, 128, 64, 2, 8, 2, 1, 1),
]
# 64 columns for each warp leave no registers for decoding.
SQUARE = force(128, 8, 256, 64, 2, 8, 2, 1, 1)
# For every quantised format: few rows in deep stages, and many with an epilogue that can quantise.
NARROW = force(8, 8, 64, 256, 3, 4, 1, 1, 1, others="gate_up.k_splits=2")
TALL = force(48, 8, 128, 128, 2, 8, 1, 1, 0)
WIDE = force(32, 16, 256, 128, 2, 8, 1, 1, 1)
