"""What the ops share, each piece written once."""
