"""A stored run's model, for prediction and export."""
