"""The Flax encoder, its heads, packing, and Hugging Face import and export."""
