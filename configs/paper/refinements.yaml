# What is each further rewrite worth? Nothing is trained.
#
# Needs: see common.yaml.
# Gives: Critic-R-Zero for K from 1 to 4, each beside no critic with K + 1 passages. K = 2, the
# paper's choice, is critic-r-zero and equal-budget.
extends: common.yaml
systems: [equal-budget, critic-r-zero]
arms:
  refinements-1: {refinements: 1}
  base-k2: {critic: none, k: 2}
  refinements-3: {refinements: 3}
  base-k4: {critic: none, k: 4}
  refinements-4: {refinements: 4}
  base-k5: {critic: none, k: 5}
