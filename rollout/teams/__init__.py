"""In LatentMAS one model plays a team, whose members hand each other their KV cache in place of text."""
