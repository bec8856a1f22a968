"""One writer for each output format, and the means to run and check an export."""
