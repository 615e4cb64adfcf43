"""Plans an epoch as work orders. Everything here is a pure function of arrays."""
