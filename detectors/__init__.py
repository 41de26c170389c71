"""What looks wrong: bursts, drift, loops, failures, taint and canaries."""
