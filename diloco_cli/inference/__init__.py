"""Using a trained model, on one device."""
