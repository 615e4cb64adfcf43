"""Imported last by the server that ranks fork from, so that their collections pass over the libraries' objects."""

import gc

gc.collect()
gc.freeze()
