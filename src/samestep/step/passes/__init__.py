"""One micro-batch: its loss, precision, compiling, buffers and hidden state."""
