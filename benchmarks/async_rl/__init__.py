"""`make async-rl`: asynchronous against synchronous rollouts, on a toy with uneven episodes and a slow tool."""
