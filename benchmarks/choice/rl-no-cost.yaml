# The same run, rewarded for right and well-formed answers alone.
extends: rl.yaml
output: runs/choice/no-cost
reward: {cost: null, tool: 0, require_latent: false}
