"""`Task`, `Row` and `Split`, and the stages that turn settings into batches."""
