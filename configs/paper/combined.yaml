# Do the critic and the trained retriever add up, and do they beat simply retrieving more?
#
# Needs: see common.yaml.
# Gives: in the paper, mean F1 on the four multi-hop sets is 0.447 for the baseline, 0.486 for
# Critic-R-Zero, 0.481 for Critic-Embed and 0.496 for both. It has no equal-budget arm.
extends: common.yaml
systems: [equal-budget, critic-r-zero, critic-embed, critic-r]
