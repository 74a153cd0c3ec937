# Does Critic-R-Zero help at every size of reasoner and critic? Nothing is trained.
#
# Needs: see common.yaml.
# Gives: each pair's gain over the same reasoner with no critic. In the paper every critic helps,
# and the largest is not always the best. The 14B reasoner with the 72B critic is critic-r-zero.
extends: common.yaml
systems: [equal-budget, critic-r-zero]
arms:
  reasoner-14b-critic-14b: &critic-14b {critic: Qwen/Qwen2.5-14B-Instruct}
  reasoner-14b-critic-32b: &critic-32b {critic: Qwen/Qwen2.5-32B-Instruct}

  reasoner-7b-critic-72b: &reasoner-7b
    reasoner: PeterJinGo/SearchR1-nq_hotpotqa_train-qwen2.5-7b-it-em-grpo-v0.3
    against: reasoner-7b
  reasoner-7b-critic-32b: {<<: [*reasoner-7b, *critic-32b]}
  reasoner-7b-critic-14b: {<<: [*reasoner-7b, *critic-14b]}
  reasoner-7b: {<<: *reasoner-7b, critic: none, against: baseline}

  reasoner-3b-critic-72b: &reasoner-3b
    reasoner: PeterJinGo/SearchR1-nq_hotpotqa_train-qwen2.5-3b-it-em-grpo-v0.3
    against: reasoner-3b
  reasoner-3b-critic-32b: {<<: [*reasoner-3b, *critic-32b]}
  reasoner-3b-critic-14b: {<<: [*reasoner-3b, *critic-14b]}
  reasoner-3b: {<<: *reasoner-3b, critic: none, against: baseline}
