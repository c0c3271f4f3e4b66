# The same run, rewarded for right and well-formed answers alone.
extends: choice.yaml
output: runs/choice/no-cost
reward: {cost: null, tool: 0, require_latent: false}
