"""Problems and trajectories: reading, generating and converting them."""
