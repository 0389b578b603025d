"""A trained model at work: recognition, alignment and export."""
