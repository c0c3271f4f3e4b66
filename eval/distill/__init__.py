"""From a chat model and problems to trajectories with latent spans: the model's own right episodes."""
