"""The augmentation policy, its draws, and Pillow's reference views."""
