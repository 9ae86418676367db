"""One model on each of several GPUs, placed, routed to and restarted by Ray Serve."""
