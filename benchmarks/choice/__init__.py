"""`make choice`: does RL learn to choose how to think?"""
