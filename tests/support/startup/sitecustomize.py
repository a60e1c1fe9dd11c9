"""The tests' Python processes start with this. Most of them do little but import large libraries."""

import gc

gc.set_threshold(100_000)  # at the default of 700, looking for garbage takes a quarter of an import
