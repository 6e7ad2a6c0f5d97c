"""What the training jobs share: the network, its evaluation, and starting the ranks."""
