"""Mining, the contrastive objective, the training loop and export."""
