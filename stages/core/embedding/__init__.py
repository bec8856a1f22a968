"""What only the embedding recipe needs. The method is E5-V (Jiang et al., arXiv 2407.12580)."""
