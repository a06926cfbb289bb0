"""What images there are."""
