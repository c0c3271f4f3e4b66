"""LatentMAS: one model plays a team, whose members hand each other working memory in place of text."""
