# Is Critic-Embed better than other retrievers, with no critic at answer time, at k of 1, 3 and 5?
#
# Needs: see common.yaml.
# Gives: each retriever's gain over Stella at the same k. In the paper, mean F1 on the four
# multi-hop sets at k = 1 is 0.447 for Stella, 0.456 for Agentic-R and 0.481 for Critic-Embed.
extends: common.yaml
systems: [critic-embed]
retrievers:
  agentic-r:
    model: liuwenhan/Agentic-R_e5
    pooling: mean
    query_prompt: "query: "
    passage_prompt: "passage: "
    query_template: "{question} [SEP] {query}"
arms:
  agentic-r: {critic: none, retriever: agentic-r}
  base-k3: {critic: none, k: 3}
  agentic-r-k3: {critic: none, k: 3, against: base-k3, retriever: agentic-r}
  critic-embed-k3: {critic: none, k: 3, against: base-k3, retriever: trained}
  base-k5: {critic: none, k: 5}
  agentic-r-k5: {critic: none, k: 5, against: base-k5, retriever: agentic-r}
  critic-embed-k5: {critic: none, k: 5, against: base-k5, retriever: trained}
