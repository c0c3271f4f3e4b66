"""The backbone with its link: embedding, attention, working memory, checkpoints."""
