"""What the NNX and the Linen form of a layer share."""
