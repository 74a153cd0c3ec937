# Does the judge need the reasoner's introspective trace? It trains two retrievers.
#
# Needs: see common.yaml.
# Gives: Critic-Embed mined with and without traces, and Critic-R-Zero with and without them. Only
# the trace is removed; the authors' ablation also changes the prompts and the decoding.
extends: common.yaml
systems: [critic-r-zero, critic-embed, no-feedback]
arms:
  critic-r-zero-no-feedback: {traces: false, against: critic-r-zero}
