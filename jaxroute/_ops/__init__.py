"""One file per op: its checks, its forward rule and its backward rule."""
