"""What the CPU kernels of training and decoding stand on: vector lanes, threads, and calls from XLA."""
